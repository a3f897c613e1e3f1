package identity

import (
	"bytes"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
)

const (
	// maxTokenSize limits the work for a token whose signature is not verified yet.
	maxTokenSize  = 32 << 10
	maxClaimDepth = 8
	maxNameLength = 200
)

// jobClaims identify a job in GitLab CI, GitHub Actions and Kubernetes.
var jobClaims = []string{"job_id", "run_id", "kubernetes.io.pod.name"}

// claimSet maps the name of each claim to its values as text. A list has several values. The name of a nested claim is
// its path, joined with dots.
type claimSet map[string][]string

// decodeToken returns the payload of a JSON Web Token, without verifying it.
func decodeToken(token string) ([]byte, error) {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 || len(token) > maxTokenSize {
		return nil, errors.New("the credential is not a JSON Web Token")
	}
	return base64.RawURLEncoding.DecodeString(parts[1])
}

func parseClaims(payload []byte) (claimSet, error) {
	claims, decoder := claimSet{}, jsontext.NewDecoder(bytes.NewBuffer(payload))
	var path []string // The current member name of each enclosing object.
	for {
		token, err := decoder.ReadToken()
		if errors.Is(err, io.EOF) {
			return claims, nil
		} else if err != nil || decoder.StackDepth() > maxClaimDepth {
			return nil, errors.New("the claims are not valid JSON, or are nested too deeply")
		}
		parentKind, index := decoder.StackIndex(decoder.StackDepth())
		switch kind := token.Kind(); {
		case kind == '{':
			path = append(path, "")
		case kind == '}':
			path = path[:len(path)-1]
		case kind == '[' || kind == ']' || kind == 'n':
		case parentKind == '{' && index%2 == 1:
			path[len(path)-1] = token.String()
		default:
			name := strings.Join(path, ".")
			claims[name] = append(claims[name], token.String())
		}
	}
}

// getValue returns the value of a claim that has exactly one.
func (c claimSet) getValue(name string) (string, error) {
	if len(c[name]) != 1 {
		return "", fmt.Errorf("the token has %d values of the claim %q, expected 1", len(c[name]), name)
	}
	return c[name][0], nil
}

func (c claimSet) matchesPatterns(patterns map[string]string) bool {
	for name, pattern := range patterns {
		if !slices.ContainsFunc(c[name], func(value string) bool { return policy.MatchGlob(pattern, value) }) {
			return false
		}
	}
	return true
}

// getJob returns the ID of the CI job or the name of the pod, or "".
func (c claimSet) getJob() string {
	for _, name := range jobClaims {
		if job, _ := c.getValue(name); isValidName(job) && !strings.Contains(job, "/") {
			return job
		}
	}
	return ""
}

// expandName replaces each {CLAIM} in template with the result of getValue, and validates the result.
func expandName(template string, getValue func(claim string) (string, error)) (string, error) {
	var name strings.Builder
	for template != "" {
		literal, remainder, hasClaim := strings.Cut(template, "{")
		claim, remainder, isClosed := strings.Cut(remainder, "}")
		if strings.Contains(literal, "}") || hasClaim && (!isClosed || claim == "" || strings.Contains(claim, "{")) {
			return "", errors.New("each pair of braces must enclose the name of one claim")
		}
		name.WriteString(literal)
		if template = remainder; hasClaim {
			value, err := getValue(claim)
			if err != nil {
				return "", err
			}
			name.WriteString(value)
		}
	}
	if owner := strings.ToLower(registry.GetRootTokenName(name.String())); !isValidName(name.String()) || slices.Contains(registry.ReservedNames, owner) {
		return "", fmt.Errorf("the name %.250q is empty, reserved, longer than %d bytes, or has an invalid character", name.String(), maxNameLength)
	}
	return name.String(), nil
}

func isValidName(name string) bool {
	return len(name) <= maxNameLength && sanitize.ReplaceUnprintable(name) == name && !strings.Contains(name, "*") && !slices.Contains(strings.Split(name, "/"), "")
}

// getIssuer returns the issuer that payload claims.
func getIssuer(payload []byte) (string, error) {
	var claims struct {
		Issuer string `json:"iss"`
	}
	err := json.Unmarshal(payload, &claims)
	return claims.Issuer, err
}
