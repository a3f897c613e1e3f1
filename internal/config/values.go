package config

import (
	"encoding"
	"fmt"
	"reflect"
	"strings"

	"offing/internal/lib/sanitize"
)

// ListValues returns the values of sections as text, by dotted key. The tables of a list are numbered from 1, as in
// "overrides.1.min_age". It omits unset values, paths, which differ between machines, and secrets.
func ListValues(sections ...Section) map[string]string {
	values := map[string]string{}
	for key, f := range newRootTable(sections) {
		addValues(values, key, f.value)
	}
	return values
}

func addValues(values map[string]string, key string, value reflect.Value) {
	switch kind := value.Kind(); {
	case kind == reflect.Struct:
		for name, f := range newTable(value) {
			if name != "token" && name != "secret" {
				addValues(values, joinKey(key, name), f.value)
			}
		}
	case kind == reflect.Map:
		for name, element := range value.Seq2() {
			if element.Kind() == reflect.Struct {
				values[joinKey(key, name.String())] = "{}" // An empty table, such as a ring, has an effect too.
			}
			addValues(values, joinKey(key, name.String()), element)
		}
	case value.Type() == reflect.TypeFor[Path]() || value.Type() == reflect.TypeFor[[]Path]():
	case (kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.String) && value.IsZero():
	case kind == reflect.Pointer:
		addValues(values, key, value.Elem())
	case kind == reflect.Slice && value.Type().Elem().Kind() == reflect.Struct:
		for i := range value.Len() {
			addValues(values, fmt.Sprintf("%s.%d", key, i+1), value.Index(i))
		}
	case kind == reflect.Slice:
		items := make([]string, value.Len())
		for i := range items {
			items[i] = formatValue(value.Index(i).Interface())
		}
		values[key] = "[" + strings.Join(items, ", ") + "]"
	default:
		values[key] = formatValue(value.Interface())
	}
}

func formatValue(value any) string {
	text := fmt.Sprint(value)
	if marshaler, ok := value.(encoding.TextMarshaler); ok {
		if encoded, err := marshaler.MarshalText(); err == nil {
			text = string(encoded)
		}
	}
	if strings.Contains(text, "://") {
		return sanitize.RedactURL(text)
	}
	return text
}
