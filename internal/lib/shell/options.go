package shell

import (
	"slices"
	"strings"
)

// Grammar describes a program's options, in the style of getopt.
type Grammar struct {
	// Short lists the option letters that take a value. Attached lists those whose optional value is part of the same
	// argument.
	Short, Attached string
	// Long lists the long options that take a value, space-separated and without dashes.
	Long string
	// StopAtOperand makes the first operand end option parsing.
	StopAtOperand bool
}

// Option is one parsed option. Name includes its dashes, and Value is empty if it has none.
type Option struct{ Name, Value string }

// Arguments is a parsed argument list.
type Arguments struct {
	Options  []Option
	Operands []string
}

// ParseArgs splits args into options and operands. A long option that g does not list has a value only in the form
// --name=value.
func (g Grammar) ParseArgs(args []string) (parsed Arguments) {
	next := func() (arg string) {
		if len(args) > 0 {
			arg, args = args[0], args[1:]
		}
		return arg
	}
	for len(args) > 0 {
		switch arg := next(); {
		case arg == "--":
			parsed.Operands, args = append(parsed.Operands, args...), nil
		case strings.HasPrefix(arg, "--"):
			name, value, joined := strings.Cut(arg, "=")
			if !joined && IsOneOf(name[2:], g.Long) {
				value = next()
			}
			parsed.Options = append(parsed.Options, Option{name, value})
		case len(arg) > 1 && arg[0] == '-':
			for letters := arg[1:]; letters != ""; {
				letter, value := letters[:1], ""
				if letters = letters[1:]; strings.Contains(g.Short+g.Attached, letter) {
					if value = strings.TrimPrefix(letters, "="); letters == "" && strings.Contains(g.Short, letter) {
						value = next()
					}
					letters = ""
				}
				parsed.Options = append(parsed.Options, Option{"-" + letter, value})
			}
		case g.StopAtOperand:
			parsed.Operands, args = append([]string{arg}, args...), nil
		default:
			parsed.Operands = append(parsed.Operands, arg)
		}
	}
	return parsed
}

// ExpandAbbreviations returns a copy of args in which each option that is a prefix of one of names, and has at least
// minLength bytes, is spelled out. npm and pip accept such abbreviations.
func ExpandAbbreviations(args []string, minLength int, names ...string) []string {
	args = slices.Clone(args)
	for i, arg := range args {
		flag, _, _ := strings.Cut(arg, "=")
		for _, name := range names {
			if len(flag) >= minLength && strings.HasPrefix(name, flag) {
				args[i] = name + arg[len(flag):]
			}
		}
	}
	return args
}

// GetValues returns the value of every option whose name is in the space-separated list names.
func (a Arguments) GetValues(names string) (values []string) {
	for _, option := range a.Options {
		if IsOneOf(option.Name, names) {
			values = append(values, option.Value)
		}
	}
	return values
}

// GetValue returns the last element of GetValues(names), or "".
func (a Arguments) GetValue(names string) string { return getLastWord(a.GetValues(names)) }

// HasOption reports whether any option in the space-separated list names is present.
func (a Arguments) HasOption(names string) bool { return len(a.GetValues(names)) > 0 }

// GetOperand returns the operand at index n, or "" if there is none.
func (a Arguments) GetOperand(n int) string {
	if n < len(a.Operands) {
		return a.Operands[n]
	}
	return ""
}

// GetOperandsFrom returns the operands from index n on.
func (a Arguments) GetOperandsFrom(n int) []string { return a.Operands[min(n, len(a.Operands)):] }

// IsOneOf reports whether word is an element of the space-separated list. Unlike a map, a constant string needs no
// initialisation, which matters because the hook starts once for each tool call.
func IsOneOf(word, list string) bool {
	for from := 0; word != "" && from < len(list); {
		n := strings.Index(list[from:], word)
		if n < 0 {
			break
		}
		start, end := from+n, from+n+len(word)
		if (start == 0 || list[start-1] == ' ') && (end == len(list) || list[end] == ' ') {
			return !strings.Contains(word, " ")
		}
		from = start + 1
	}
	return false
}

// HasAnyOf reports whether any of words is an element of the space-separated list.
func HasAnyOf(words []string, list string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return IsOneOf(word, list) })
}

func getLastWord(words []string) string {
	if len(words) == 0 {
		return ""
	}
	return words[len(words)-1]
}
