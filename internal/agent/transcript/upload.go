package transcript

import (
	"bufio"
	"context"
	"encoding/json/v2"
	"errors"
	"io"
	"os"

	"offing/internal/api"
)

// A part ends with the entry that reaches one of these limits, which keeps it below the mirror's default body limit.
const maxPartSize, maxPartEntries = 1 << 20, 2000

// Uploader sends a transcript to a mirror as it grows. It is not safe for concurrent use.
type Uploader struct {
	Writer *Writer
	Client *api.Client

	// byteOffset and entryCount describe what the mirror has accepted, and state is the last one that it received.
	byteOffset int64
	entryCount int
	state      api.RunState
}

// UploadPending sends the entries that the mirror has not accepted yet, and the summary if its state has changed.
func (u *Uploader) UploadPending(ctx context.Context) error {
	run := u.Writer.GetRun()
	file, err := os.Open(u.Writer.store.getPath(run.ID, transcriptSuffix))
	if err != nil {
		return err
	}
	defer file.Close()
	for {
		part, size := api.TranscriptPart{Run: run, Offset: u.entryCount}, 0
		lines := bufio.NewReader(io.NewSectionReader(file, u.byteOffset, maxPartSize+maxLineSize))
		for size < maxPartSize && len(part.Entries) < maxPartEntries {
			line, err := lines.ReadBytes('\n')
			if errors.Is(err, io.EOF) { // An incomplete line is still being written.
				break
			}
			var entry api.Entry
			if err = errors.Join(err, json.Unmarshal(line, &entry)); err != nil {
				return err
			}
			part.Entries, size = append(part.Entries, entry), size+len(line)
		}
		if size == 0 && u.state == run.State {
			return nil
		}
		if err := u.Client.UploadTranscript(ctx, part); err != nil {
			return err
		}
		u.byteOffset, u.entryCount, u.state = u.byteOffset+int64(size), u.entryCount+len(part.Entries), run.State
	}
}
