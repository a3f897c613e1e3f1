package setup

import (
	"fmt"
	"strings"

	udiff "github.com/aymanbagabas/go-udiff"

	"offing/internal/lib/sanitize"
	"offing/internal/lib/textfile"
)

// FormatDiff returns e as a unified diff, with the mirror's tokens and anything else that resembles a secret masked.
func (p *Plan) FormatDiff(e Edit) string {
	before, _ := textfile.DecodeText(e.before.Data) // ParseDocument has already decoded both.
	after, _ := textfile.DecodeText(e.after.Data)
	diff := udiff.Unified(e.Path, e.Path, string(before), string(after))
	for _, j := range []*journal{p.oldJournal, p.newJournal} {
		for _, endpoint := range j.Endpoints {
			if endpoint.Token != "" {
				diff = strings.ReplaceAll(diff, endpoint.Token, sanitize.Masked)
			}
		}
	}
	var output strings.Builder
	for line := range strings.Lines(sanitize.MaskSecrets(diff)) {
		fmt.Fprintln(&output, sanitize.ReplaceUnprintable(strings.TrimRight(line, "\r\n")))
	}
	if e.before.Exists && e.after.Exists && e.before.Mode != e.after.Mode {
		fmt.Fprintf(&output, "mode of %s: %o becomes %o\n", sanitize.ReplaceUnprintable(e.Path), e.before.Mode, e.after.Mode)
	}
	return output.String()
}
