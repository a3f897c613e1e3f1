package metadata

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"

	"offing/internal/lib/jsonscan"
	"offing/registry"
)

// UnmarshalJSONFrom implements json.UnmarshalerFrom. It rejects a list that has too many files for its size.
func (l *FileList) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	var list struct {
		Files jsonscan.ElementVisitor[FileRecord] `json:"files"`
	}
	list.Files = func(file *FileRecord) error {
		l.Files = append(l.Files, *file)
		// The size is doubled because the shortest valid record is slightly shorter than an index entry may be.
		return registry.CheckEntryCount(len(l.Files), 2*int(decoder.InputOffset()))
	}
	err := json.UnmarshalDecode(decoder, &list)
	l.Files = slices.Clone(l.Files) // The spare capacity would stay in memory with the record.
	return err
}
