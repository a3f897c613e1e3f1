package sanitize

import (
	"encoding/base64"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

const (
	base62 = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	base32 = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
)

func TestFindCredentials_GeneratedSecrets(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, c := range []struct {
		template, alphabet string
		length             int
	}{
		{"const client = login('ghp_%')", base62, 36}, {"id: AKIA%", base32, 16}, {"offing_%", strings.ToLower(base32), 26},
		{"sk-ant-api03-%", base62, 90}, {"cio%", base62, 32}, {"https://npm_%@git.test", base62, 36}, {"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.%", base62, 43},
		{"API_KEY=%", "0123456789abcdef", 32}, {`{"db_password": "%"}`, base62, 20}, {"postgres://app:%@db.test/app", base62, 24},
		{"-----BEGIN OPENSSH PRIVATE KEY-----\r\n%\r\n-----END OPENSSH PRIVATE KEY-----", base62, 64},
		{`"private_key": "-----BEGIN PRIVATE KEY-----\n%\n-----END PRIVATE KEY-----\n"`, base62, 64},
	} {
		missedCount := 0
		for range 1000 {
			secret := make([]byte, c.length)
			for i := range secret {
				secret[i] = c.alphabet[random.IntN(len(c.alphabet))]
			}
			if len(slices.Collect(FindCredentials(strings.Replace(c.template, "%", string(secret), 1)))) != 1 {
				missedCount++
			}
		}
		if missedCount > 10 {
			t.Errorf("%s: missed %d of 1000 secrets", c.template, missedCount)
		}
	}
}

func TestFindCredentials_OrdinarySource(t *testing.T) {
	texts := []string{
		"token = request.headers.get('X-Token')", "password: ${DATABASE_PASSWORD}", "API_KEY=your-api-key-here", "secret = loadSigningSecretForTenant",
		"postgres://postgres:postgres@localhost/app", "AKIAIOSFODNN7EXAMPLE", "ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx1", "npm_package_version_2_field",
		`if pem.startswith("-----BEGIN RSA PRIVATE KEY-----"):`, "cache_key = 'c3ab8ff13720e8ad9047dd39466b3c89'", "accessToken: oauth2Client.credentials",
		"//# sourceMappingURL=data:application/json;base64,eyJ2ZXJzaW9uIjozLCJmaWxlIjoiYS5qcyJ9",
	}
	random := rand.NewChaCha8([32]byte{})
	for range 50_000 {
		sum := make([]byte, 64)
		_, _ = random.Read(sum)
		texts = append(texts, `"integrity": "sha512-`+base64.StdEncoding.EncodeToString(sum)+`"`)
	}
	for _, text := range texts {
		for credential := range FindCredentials(text) {
			t.Errorf("%s: found %v, expected nothing", text, credential)
		}
	}
}
