// Package config loads configuration structs from a TOML file, OFFING_* environment variables and flags, and defines
// the value types that those structs share.
//
// The package has no schema of its own. Each component declares a struct, fills it with its defaults and passes it to
// Load as a Section. A field's toml tag gives its key, and the key gives its variable: limits.stop_delay is
// OFFING_LIMITS_STOP_DELAY. The field's type determines how it is decoded:
//
//	string, encoding.TextUnmarshaler   one value; an empty value keeps the default
//	struct                             a table; an embedded struct adds its keys to the enclosing table
//	map[string]struct                  tables that the user names, such as [rings.NAME]
//	slice                              a list
//	pointer                            an optional value, nil unless it is set
//
// Fields with no toml tag, or with toml:"-", are ignored. Two further tags are recognised: env:"NAME" adds a second,
// lower-priority variable, and reload:"true" marks a field that ListRestartKeys ignores.
package config

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	"offing/internal/lib/sanitize"

	"github.com/pelletier/go-toml/v2"
)

// DefaultListen is the address on which the server listens, and at which client commands look for it, by default.
const DefaultListen = "127.0.0.1:7447"

// Section binds a struct to a table of the configuration file.
type Section struct {
	// Key is the name of the table. If it is empty, the struct's fields are top-level keys.
	Key string
	// Value is a pointer to a struct that holds the defaults. It may implement Validator and ConditionalDefaulter.
	Value any
}

// Validator is implemented by a Section's value that has constraints between keys.
type Validator interface {
	// Validate is called after all sections are decoded. It should return a *KeyError, to which Load adds the
	// source position.
	Validate() error
}

// ConditionalDefaulter is implemented by a Section's value whose defaults depend on which keys are set.
type ConditionalDefaulter interface {
	// ApplyConditionalDefaults is called before Validate. isSet reports whether any source sets the given dotted key
	// or a key below it.
	ApplyConditionalDefaults(isSet func(key string) bool)
}

// KeyError reports an invalid configuration value.
type KeyError struct {
	// Key is the full dotted key, such as "hook.rules.push.ring".
	Key string
	// Value is the invalid value. It is printed through sanitize.RedactURL, and omitted if it is empty.
	Value string
	// Err describes the fix.
	Err error
}

// NewKeyError returns a *KeyError whose Err is built by fmt.Errorf. Pass an empty value if it may be a secret.
func NewKeyError(key, value, format string, args ...any) error {
	return &KeyError{Key: key, Value: value, Err: fmt.Errorf(format, args...)}
}

func (e *KeyError) Error() string {
	if e.Value == "" {
		return fmt.Sprintf("%s: %v", e.Key, e.Err)
	}
	return fmt.Sprintf("%s = %q: %v", e.Key, sanitize.RedactURL(e.Value), e.Err)
}

func (e *KeyError) Unwrap() error { return e.Err }

// MarshalSections encodes sections as a TOML file from which Load reads the same values. Each section needs a Key, and
// each value type that is not a string or a Bool must implement encoding.TextMarshaler.
func MarshalSections(sections ...Section) ([]byte, error) {
	document := map[string]any{}
	for _, section := range sections {
		document[section.Key] = section.Value
	}
	return toml.Marshal(document)
}

// ListRestartKeys returns the sorted top-level keys under which current and next differ, ignoring fields that are
// tagged reload:"true". Both arguments must have the same schema.
func ListRestartKeys(current, next []Section) []string {
	currentTable, nextTable := newRootTable(current), newRootTable(next)
	return slices.DeleteFunc(sortKeys(currentTable), func(key string) bool { return !requiresRestart(currentTable[key], nextTable[key]) })
}

func requiresRestart(current, next field) bool {
	switch {
	case current.tag.Get("reload") == "true":
		return false
	case current.value.Kind() != reflect.Struct:
		return !reflect.DeepEqual(current.value.Interface(), next.value.Interface())
	}
	nextTable := newTable(next.value)
	for name, child := range newTable(current.value) {
		if requiresRestart(child, nextTable[name]) {
			return true
		}
	}
	return false
}

// field is a settable struct field and its tag.
type field struct {
	value reflect.Value
	tag   reflect.StructTag
}

// table maps the key names of one TOML table to their fields.
type table map[string]field

// newRootTable returns the top-level table that sections define.
func newRootTable(sections []Section) table {
	root := table{}
	for _, section := range sections {
		value := reflect.ValueOf(section.Value).Elem()
		if section.Key == "" {
			root.addFields(newTable(value))
		} else {
			root.addFields(table{section.Key: {value: value}})
		}
	}
	return root
}

// newTable returns the table that a struct defines.
func newTable(structValue reflect.Value) table {
	fields := table{}
	for info, value := range structValue.Fields() {
		switch name := info.Tag.Get("toml"); {
		case name == "" && info.Anonymous && value.Kind() == reflect.Struct:
			fields.addFields(newTable(value))
		case name != "" && name != "-":
			fields.addFields(table{name: {value, info.Tag}})
		}
	}
	return fields
}

// addFields panics on a duplicate key, because one of the two fields would silently keep its default.
func (t table) addFields(other table) {
	for name, f := range other {
		if _, exists := t[name]; exists {
			panic(fmt.Sprintf("config: key %q is declared twice", name))
		}
		t[name] = f
	}
}

// flattenFields returns every non-struct field in and below t by its dotted key. prefix is the key of t.
func (t table) flattenFields(prefix string) table {
	leaves := table{}
	for name, f := range t {
		if key := joinKey(prefix, name); f.value.Kind() == reflect.Struct {
			maps.Copy(leaves, newTable(f.value).flattenFields(key))
		} else {
			leaves[key] = f
		}
	}
	return leaves
}

func sortKeys[M ~map[string]V, V any](m M) []string { return slices.Sorted(maps.Keys(m)) }

func joinKey(prefix, name string) string {
	if prefix == "" {
		return name
	}
	return prefix + "." + name
}
