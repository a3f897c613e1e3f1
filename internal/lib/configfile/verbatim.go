package configfile

// verbatimEditor treats a whole file as the value of every key.
type verbatimEditor string

func (v verbatimEditor) getValue(Key) (Value, bool) { return NewString(string(v)), v != "" }

func (verbatimEditor) setValue(s Setting) string { return s.Value.Text }

func (verbatimEditor) removeKey(Key) string { return "" }
