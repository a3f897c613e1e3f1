package sanitize

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestMaskSecrets_HidesSecrets(t *testing.T) {
	const secret = "s3cr3tS3cr3ts3cr3tS3cr3ts3cr3tS3cr3t"
	for _, form := range []string{
		"offing_%", "npm/10 (offing_%)", "ghp_%", "sk-%", "https://me:%@mirror.test/npm/", "https://%@git.test/x",
		`curl -H "Authorization: Bearer %" x`, "Bearer %", "NPM_TOKEN=% npm publish", "AWS_SECRET_ACCESS_KEY=% aws", `{"password": "a %"}`,
		"login --password % now", "//mirror.test/:_authToken=%", "npm config set //mirror.test/:_authToken %", "curl -u me:% x",
		"https://x.test/?a=1&access_token=%&b=2", "X-Api-Key: %", "<password>%</password>", "-----BEGIN RSA PRIVATE KEY-----\n%\n-----END RSA PRIVATE KEY-----",
	} {
		actual := MaskSecrets(strings.Replace(form, "%", secret, 1))
		if strings.Contains(actual, "s3cr3t") || !strings.Contains(actual, Masked) {
			t.Errorf("%s: masked text = %q", form, actual)
		}
	}
}

func TestMaskSecrets_PreservesOtherText(t *testing.T) {
	for _, text := range []string{
		"npm/10.9.0 node/v22.1.0 linux x64 workspaces/false", `pip/24.0 {"ci":null,"python":"3.12.1"}`, "git push -u origin main",
		"offing_alerts_total", "npm install @scope/token-parser jsonwebtoken@9", "https://mirror.test/npm/@scope/name", "the token was revoked",
		"echo token>a; rm b; cat <c",
	} {
		if actual := MaskSecrets(text); actual != text {
			t.Errorf("MaskSecrets(%q) = %q, expected no change", text, actual)
		}
	}
}

func TestSanitizeText_MasksSecretAcrossLimit(t *testing.T) {
	actual := SanitizeText("é\x1b[2J\xff"+strings.Repeat("é", 20)+" https://me:"+strings.Repeat("z", 100)+"@x.test", 70)
	if len(actual) > 70 || !utf8.ValidString(actual) || strings.ContainsAny(actual, "z\x1b") {
		t.Errorf("SanitizeText returned %q", actual)
	}
}

func TestMaskSecrets_MasksOnlyTheSecret(t *testing.T) {
	// The secret is the text between « and ».
	for _, text := range []string{
		"git clone https://«me:pass»@host.test/a@b",
		`curl -H "Authorization:« Basic abc»" -u me:«pass» host.test`,
		"curl 'host.test?a=1&access_token=«abc»&b=2'",
		`API_KEY=«abc» DB_PASSWORD='«a b»' run --token «abc» --client-secret=«abc» --verbose`,
		`{"password": "«a b»", "name": "x"} {\"apiKey\":\"«abc»\"}`,
		"npm config set //host.test/:_authToken «abc»",
		"npmAuthToken: «abc»\nnpmAuthIdent: «me:pass»",
		"mysql -u root -p«abc» db; mkdir -p dir",
		"echo «offing_" + strings.Repeat("A1", 16) + "» «ghp_" + strings.Repeat("b2", 18) + "»",
		"-----BEGIN «RSA PRIVATE KEY-----\nabc\n»-----END RSA PRIVATE KEY-----",
		`X_TOKEN="$(rm file)" run`,
		"offing token create a; git commit -m 'the password field' --author me; npm_config_registry=x é",
	} {
		var expected strings.Builder
		for part := range strings.SplitSeq(text, "»") {
			before, _, secret := strings.Cut(part, "«")
			if expected.WriteString(before); secret {
				expected.WriteString(Masked)
			}
		}
		if actual := MaskSecrets(strings.NewReplacer("«", "", "»", "").Replace(text)); actual != expected.String() {
			t.Errorf("actual   %s\nexpected %s", actual, expected.String())
		}
	}
}
