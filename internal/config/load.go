package config

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
)

// Sources are the inputs of Load. Flags override environment variables, which override the file.
type Sources struct {
	// File is the path of the TOML file. If it is empty, OFFING_CONFIG is used; if that is empty too, no file is read.
	File string
	// Env looks up an environment variable. Nil is an empty environment.
	Env   func(string) string
	Flags []Flag
}

// Flag is a command-line flag that sets a key. A Flag with an empty Value is ignored.
type Flag struct {
	// Name is shown in errors, such as "--min-age".
	Name string
	// Key is a dotted key, such as "osv.source".
	Key   string
	Value string
}

// Load decodes sources into sections, and then validates the sections in order. A key in the file that no section
// declares is an error. Errors name the source position, the key, the value without secrets, and the fix.
func Load(sources Sources, sections ...Section) error {
	if sources.Env == nil {
		sources.Env = func(string) string { return "" }
	}
	d := decoder{root: newRootTable(sections), positions: sourcePositions{}}
	if file := cmp.Or(sources.File, sources.Env("OFFING_CONFIG")); file != "" {
		if err := d.decodeFile(file); err != nil {
			return err
		}
	}
	if err := d.applyOverrides(sources); err != nil {
		return err
	}
	for _, section := range sections {
		if defaulter, ok := section.Value.(ConditionalDefaulter); ok {
			defaulter.ApplyConditionalDefaults(d.positions.isSet)
		}
		if validator, ok := section.Value.(Validator); ok {
			if err := validator.Validate(); err != nil {
				return d.positions.wrapWithSource(err)
			}
		}
	}
	return nil
}

// applyOverrides assigns every key that a flag or an environment variable sets.
func (d decoder) applyOverrides(sources Sources) error {
	leaves := d.root.flattenFields("")
	for _, key := range sortKeys(leaves) {
		leaf := leaves[key]
		sourceName, text := sources.findOverride(key, leaf.tag.Get("env"))
		if text == "" {
			continue
		}
		d.positions[key] = sourceName
		var value any = text
		if leaf.value.Kind() == reflect.Slice {
			value = splitList(text, leaf.value.Type())
		}
		if err := d.assignValue(leaf.value, key, value); err != nil {
			return err
		}
	}
	return nil
}

// findOverride returns the name and value of the highest-priority flag or variable that sets key. text is empty if
// there is none.
func (s Sources) findOverride(key, aliasVariable string) (sourceName, text string) {
	for _, flag := range s.Flags {
		if flag.Key == key && flag.Value != "" {
			return flag.Name, flag.Value
		}
	}
	name := "OFFING_" + strings.ToUpper(strings.ReplaceAll(strings.ReplaceAll(key, ".", "_"), "-", "_"))
	if text = s.Env(name); text != "" || aliasVariable == "" {
		return name, text
	}
	return aliasVariable, s.Env(aliasVariable)
}

// splitList splits the value of a variable into list items. Paths, which may contain commas and spaces, are split like
// PATH. Other items, which may contain colons, are split at commas and spaces.
func splitList(text string, listType reflect.Type) (items []any) {
	parts := strings.Fields(strings.ReplaceAll(text, ",", " "))
	if listType == reflect.TypeFor[[]Path]() {
		parts = filepath.SplitList(text)
	}
	for _, item := range parts {
		if item != "" {
			items = append(items, item)
		}
	}
	return items
}

// sourcePositions maps a dotted key to where it was set: FILE:LINE, a variable name or a flag name.
type sourcePositions map[string]string

// isSet reports whether key, or any key below it, was set.
func (p sourcePositions) isSet(key string) bool {
	for candidate := range p {
		if candidate == key || strings.HasPrefix(candidate, key+".") {
			return true
		}
	}
	return false
}

// wrapWithSource prefixes a *KeyError with the position of its key, or of the nearest enclosing table if the key has
// no recorded position. It returns other errors unchanged.
func (p sourcePositions) wrapWithSource(err error) error {
	keyErr, hasKey := errors.AsType[*KeyError](err)
	if !hasKey {
		return err
	}
	for key := keyErr.Key; hasKey; key, _, hasKey = strings.CutLast(key, ".") {
		if position := p[key]; position != "" {
			return fmt.Errorf("%s: %w", position, err)
		}
	}
	return err
}
