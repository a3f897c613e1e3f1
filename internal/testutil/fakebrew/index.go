package fakebrew

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha512"
	"crypto/x509"
	"encoding/base64"
	"encoding/json/v2"
	"encoding/pem"
	"fmt"
	mathrand "math/rand/v2"
	"strings"
	"sync"
	"time"
)

var testKey = sync.OnceValue(func() *rsa.PrivateKey { return mustSucceed(rsa.GenerateKey(rand.Reader, 2048)) })

// PublicKey returns the PEM-encoded public half of this process's signing key.
func PublicKey() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: mustSucceed(x509.MarshalPKIXPublicKey(&testKey().PublicKey))})
}

// SignPayload signs a payload as Homebrew does.
func SignPayload(payload []byte) []byte {
	protected := base64.URLEncoding.EncodeToString([]byte(`{"alg":"PS512","b64":false,"crit":["b64"]}`))
	digest := sha512.Sum512(append([]byte(protected+"."), payload...))
	signature := mustSucceed(rsa.SignPSS(rand.Reader, testKey(), crypto.SHA512, digest[:], &rsa.PSSOptions{SaltLength: rsa.PSSSaltLengthEqualsHash}))
	return fmt.Appendf(nil, `{"payload":%s,"signatures":[{"protected":%q,"header":{"kid":"homebrew-1"},"signature":%q}]}`,
		marshalJSON(string(payload)), protected, base64.URLEncoding.EncodeToString(signature))
}

type payload struct {
	Metadata struct {
		Version   string `json:"homebrew_version"`
		Tag       string `json:"bottle_tag"`
		Generated int64  `json:"generated_at"`
	} `json:"metadata"`
	Formulae          map[string]formulaEntry `json:"formulae"`
	Casks             map[string]caskEntry    `json:"casks"`
	Aliases           map[string]string       `json:"formula_aliases"`
	Renames           map[string]string       `json:"formula_renames"`
	CaskRenames       map[string]string       `json:"cask_renames"`
	FormulaHead       string                  `json:"formula_tap_git_head"`
	CaskHead          string                  `json:"cask_tap_git_head"`
	FormulaMigrations map[string]string       `json:"formula_tap_migrations"`
	CaskMigrations    map[string]string       `json:"cask_tap_migrations"`
}

type formulaEntry struct {
	Description  string            `json:"desc"`
	Homepage     string            `json:"homepage"`
	License      string            `json:"license"`
	SourceSum    string            `json:"ruby_source_checksum"`
	URL          []string          `json:"stable_url_args"`
	StableSum    string            `json:"stable_checksum"`
	Version      string            `json:"stable_version"`
	Revision     int               `json:"revision,omitzero"`
	Scheme       int               `json:"version_scheme,omitzero"`
	Rebuild      int               `json:"bottle_rebuild,omitzero"`
	Checksum     string            `json:"bottle_checksum"`
	Tag          string            `json:"bottle_tag,omitempty"`
	Dependencies []string          `json:"stable_dependencies,omitempty"`
	Disable      map[string]string `json:"disable_args,omitempty"`
}

type caskEntry struct {
	Description string   `json:"desc,omitempty"`
	Version     string   `json:"version"`
	Sum         string   `json:"sha256"`
	URL         []string `json:"url_args"`
}

// SignIndex publishes an index for each platform, dated now, and returns the first platform's.
func (r *Registry) SignIndex() []byte { return r.SignIndexAt(r.now()) }

// SignIndexAt is like SignIndex, with the generation time at.
func (r *Registry) SignIndexAt(at time.Time) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, platform := range r.platforms {
		p := payload{
			Formulae: map[string]formulaEntry{}, Casks: map[string]caskEntry{}, Aliases: r.aliases, Renames: r.renames,
			FormulaHead: strings.Repeat("1", 40), CaskHead: strings.Repeat("2", 40),
		}
		p.Metadata.Version, p.Metadata.Tag, p.Metadata.Generated = "6.0.0", platform, at.Unix()
		for name, f := range r.formulae {
			p.Formulae[name] = newFormulaEntry(f, r.bottles[[2]string{platform, name}].sum)
		}
		for name, version := range r.casks {
			p.Casks[name] = newCaskEntry(name, version)
		}
		p.addPadding(r.padding)
		r.files[IndexPath(platform)] = SignPayload(marshalJSON(p))
	}
	return r.files[IndexPath(r.platforms[0])]
}

func newFormulaEntry(f Formula, checksum string) formulaEntry {
	e := formulaEntry{
		Description: "A formula for tests", Homepage: "https://source.test/" + f.Name, License: "MIT",
		SourceSum: computeSHA256([]byte(f.Name + f.Version + ".rb")), StableSum: computeSHA256([]byte(f.Name + f.Version)),
		URL:     []string{"https://source.test/" + f.Name + "-" + f.Version + ".tar.gz"},
		Version: f.Version, Revision: f.Revision, Scheme: f.Scheme, Rebuild: f.Rebuild, Checksum: checksum, Dependencies: f.Dependencies,
	}
	if f.Tag != "" {
		e.Tag = ":" + f.Tag
	}
	if !f.Disabled.IsZero() {
		e.Disable = map[string]string{":date": f.Disabled.Format(time.DateOnly), ":because": ":unmaintained"}
	}
	return e
}

func newCaskEntry(name, version string) caskEntry {
	return caskEntry{Version: version, Sum: computeSHA256([]byte(name + version)), URL: []string{"https://casks.test/" + name + "-" + version + ".zip"}}
}

// addPadding adds count formulae and casks with incompressible digests and compressible descriptions. One formula in
// forty has a new version each day, and the output for a given day is deterministic.
func (p *payload) addPadding(count int) {
	random := mathrand.New(mathrand.NewPCG(1, 2))
	generateDescription := func() string {
		var text strings.Builder
		for range 96 {
			fmt.Fprintf(&text, "word%x ", int(random.ExpFloat64()*12))
		}
		return text.String()
	}
	day := int(p.Metadata.Generated / (24 * 60 * 60))
	for i := range count {
		f := Formula{Name: fmt.Sprint("pad", i), Version: fmt.Sprint("1.", (day+i)/40), Dependencies: []string{fmt.Sprint("pad", i/2), fmt.Sprint("pad", i/3)}}
		e, c := newFormulaEntry(f, computeSHA256([]byte(f.Name+f.Version+p.Metadata.Tag))), newCaskEntry(fmt.Sprint("app", i), f.Version)
		e.Description, c.Description = generateDescription(), generateDescription()
		p.Formulae[f.Name], p.Casks[fmt.Sprint("app", i)] = e, c
	}
}

func marshalJSON[T any](value T) []byte {
	return mustSucceed(json.Marshal(value, json.Deterministic(true)))
}

func mustSucceed[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
