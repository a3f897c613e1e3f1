package inspect

import (
	"strings"
	"testing"
)

func TestConfusionTest(t *testing.T) {
	for pair, expected := range map[string]bool{
		"rustdecimal rust_decimal": true, "dateutil-python python-dateutil": true, "types-node @types/node": true,
		"reqeusts requests": true, "axois axios": true, "expres express": true, "lodassh lodash": true, "c0lors colors": true,
		"rnoment moment": true, "faster_log fast_log": true, "proc-macro1 proc-macro2": true, "lodash-js lodash": true,
		"@typez/node @types/node": true, "JSONStream jsonstream": true,

		"lodash lodash": false, "ms mz": false, "@babel/cose @babel/core": false, "@acme/lodash lodash": false,
		"react-icons react": false, "nvidia-cublas-cu13 nvidia-cublas-cu12": false, "requestsss requests": false, "- lodash": false,
	} {
		name, target, _ := strings.Cut(pair, " ")
		if actual := NewConfusionTest(name)(target); actual != expected {
			t.Errorf("%s resembles %s: %t, expected %t", name, target, actual, expected)
		}
	}
}
