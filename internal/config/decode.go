package config

import (
	"encoding"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// decoder assigns values to struct fields. The file, variables and flags all pass through it, so they have the same
// syntax and the same errors.
type decoder struct {
	root      table
	positions sourcePositions
	// baseDirectory is the base of relative paths. Empty means the working directory.
	baseDirectory string
}

// pathResolver is implemented by value types that may hold a relative path.
type pathResolver interface {
	resolvePath(baseDirectory string) error
}

// assignValue sets target from value, which has one of the types that the TOML parser produces.
func (d decoder) assignValue(target reflect.Value, key string, value any) error {
	switch target.Kind() {
	case reflect.Struct:
		return d.assignTable(newTable(target), key, value)
	case reflect.Map:
		return d.assignNamedTables(target, key, value)
	case reflect.Slice:
		return d.assignList(target, key, value)
	case reflect.Pointer:
		if value == "" {
			return nil
		}
		target.Set(reflect.New(target.Type().Elem()))
		return d.assignValue(target.Elem(), key, value)
	}
	switch value.(type) {
	case []any, map[string]any:
		return fmt.Errorf("%s: %s takes one value in quotes, not a list or a section", d.positions[key], key)
	}
	text := strings.TrimSpace(fmt.Sprint(value))
	if err := d.assignScalar(target, text); err != nil {
		return d.positions.wrapWithSource(&KeyError{Key: key, Value: text, Err: err})
	}
	return nil
}

// assignScalar sets a string or an encoding.TextUnmarshaler. Empty text keeps the default.
func (d decoder) assignScalar(target reflect.Value, text string) error {
	if text == "" {
		return nil
	}
	pointer := target.Addr().Interface()
	var err error
	if unmarshaler, ok := pointer.(encoding.TextUnmarshaler); ok {
		err = unmarshaler.UnmarshalText([]byte(text))
	} else {
		target.SetString(text)
	}
	if resolver, ok := pointer.(pathResolver); ok && err == nil {
		return resolver.resolvePath(d.baseDirectory)
	}
	return err
}

// assignList replaces the slice target. A single value is accepted as a list of one item.
func (d decoder) assignList(target reflect.Value, key string, value any) error {
	items, ok := value.([]any)
	if !ok {
		items = []any{value}
	}
	target.Set(reflect.MakeSlice(target.Type(), len(items), len(items)))
	errs := make([]error, len(items))
	for i, item := range items {
		errs[i] = d.assignValue(target.Index(i), key, item)
	}
	return errors.Join(errs...)
}

// assignNamedTables replaces the map target with one element for each [key.NAME] table.
func (d decoder) assignNamedTables(target reflect.Value, key string, value any) error {
	values, ok := value.(map[string]any)
	if !ok {
		return fmt.Errorf("%s: %s contains named sections; write [%s.NAME]", d.positions[key], key, key)
	}
	target.Set(reflect.MakeMap(target.Type()))
	var errs []error
	for _, name := range sortKeys(values) {
		element := reflect.New(target.Type().Elem()).Elem()
		errs = append(errs, d.assignValue(element, joinKey(key, name), values[name]))
		target.SetMapIndex(reflect.ValueOf(name), element)
	}
	return errors.Join(errs...)
}

// assignTable sets the fields that value names, and returns the errors of all its keys together.
func (d decoder) assignTable(fields table, key string, value any) error {
	values, ok := value.(map[string]any)
	if !ok {
		return fmt.Errorf("%s: %s is a section; write [%s] and below it any of %s",
			d.positions[key], key, key, strings.Join(sortKeys(fields), ", "))
	}
	var errs []error
	for _, name := range sortKeys(values) {
		if f, ok := fields[name]; ok {
			errs = append(errs, d.assignValue(f.value, joinKey(key, name), values[name]))
		} else {
			errs = append(errs, d.newUnknownKeyError(joinKey(key, name), values[name], sortKeys(fields.flattenFields(key))))
		}
	}
	return errors.Join(errs...)
}

// newUnknownKeyError returns an error that suggests the declared key with the smallest edit distance to key.
func (d decoder) newUnknownKeyError(key string, value any, siblingKeys []string) error {
	candidates := slices.Concat(siblingKeys, sortKeys(d.root.flattenFields("")))
	if _, isTable := value.(map[string]any); isTable {
		candidates = append(candidates, sortKeys(d.root)...)
	}
	// The last component has double weight, because a correct name in the wrong section is a common mistake.
	lowerKey := strings.ToLower(key[:min(len(key), 100)])
	getDistance := func(candidate string) int {
		return levenshtein.ComputeDistance(lowerKey, candidate) + 2*levenshtein.ComputeDistance(getBaseName(lowerKey), getBaseName(candidate))
	}
	nearest := slices.MinFunc(candidates, func(a, b string) int { return getDistance(a) - getDistance(b) })
	hint := ""
	if getBaseName(key) == nearest {
		hint = ", which goes above the first [section]"
	}
	return fmt.Errorf("%s: unknown key %q; the nearest known key is %q%s", d.positions[key], key, nearest, hint)
}

// getBaseName returns the last component of a dotted key.
func getBaseName(key string) string { return key[strings.LastIndex(key, ".")+1:] }
