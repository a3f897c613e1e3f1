package review

import (
	"regexp"
	"time"

	"offing/internal/config"
)

// Config is the [review] section, which configures the model that reviews sensitive calls.
type Config struct {
	// Model is empty if reviews are disabled.
	Model string   `toml:"model"`
	API   ModelAPI `toml:"api"`
	// URL is the API's base URL. Empty selects the vendor's own service.
	URL config.URL `toml:"url"`
	// KeyEnv is the environment variable that holds the API key. KeyFile, if set, takes precedence.
	KeyEnv  string      `toml:"key_env"`
	KeyFile config.Path `toml:"key_file"`
	// Instructions describe the agent's task and its restrictions to the model.
	Instructions string          `toml:"instructions"`
	Timeout      config.Interval `toml:"timeout"`
}

// MaxTimeout is the upper limit of Config.Timeout. It is shorter than the time that an agent waits for the hook.
const MaxTimeout = 100 * time.Second

// ModelAPI is the wire format of a model server.
type ModelAPI uint8

// The values of ModelAPI.
const (
	Anthropic ModelAPI = iota
	OpenAI
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *ModelAPI) UnmarshalText(text []byte) error {
	return config.ParseEnum(a, text, modelAPINames...)
}

// MarshalText implements encoding.TextMarshaler.
func (a ModelAPI) MarshalText() ([]byte, error) { return []byte(modelAPINames[a]), nil }

var modelAPINames = []string{"anthropic", "openai"}

// NewConfig returns the defaults, with which reviews are disabled.
func NewConfig() Config {
	return Config{KeyEnv: "OFFING_REVIEW_KEY", Timeout: config.Interval(20 * time.Second)}
}

// Validate implements config.Validator.
func (c *Config) Validate() error {
	if time.Duration(c.Timeout) > MaxTimeout {
		return config.NewKeyError("review.timeout", config.Duration(c.Timeout).String(), `use at most "100s", since the agent waits no longer for its hook`)
	}
	if c.Model == "" && c.URL != "" {
		return config.NewKeyError("review.url", string(c.URL), "reviews stay off until review.model names a model; set it, or remove this")
	}
	// An invalid value may be the key itself, so the error omits it.
	if c.Model != "" && !regexp.MustCompile(`^[A-Za-z_]\w*$`).MatchString(c.KeyEnv) {
		return config.NewKeyError("review.key_env", "***", "name the variable that holds the key, not the key")
	}
	return nil
}
