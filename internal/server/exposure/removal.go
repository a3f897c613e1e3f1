package exposure

import (
	"context"
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"

	"offing/registry"
	"offing/storage"
)

// removalPrefix contains one object for each delivered version that upstream has removed. A removal is detected only
// once, but its check must be repeated after a crash, and when old downloads are recovered.
const removalPrefix = "alerts/removed/"

func (m *Monitor) storeRemovals(ctx context.Context, removed map[registry.Spec]bool) error {
	for spec := range removed {
		data, err := json.Marshal(spec)
		if err == nil {
			err = storage.WriteAll(ctx, m.Store, fmt.Sprintf("%s%.16x", removalPrefix, sha256.Sum256(data)), data)
		}
		if err != nil {
			return fmt.Errorf("store the removal of %s: %w", spec, err)
		}
	}
	return nil
}

// checkStoredRemovals checks every removal that any replica has stored.
func (m *Monitor) checkStoredRemovals(ctx context.Context) error {
	objects, err := m.Store.List(ctx, removalPrefix)
	if err != nil {
		return err
	}
	removed := map[registry.Spec]bool{}
	for _, o := range objects {
		data, err := storage.ReadAll(ctx, m.Store, o.Key)
		if err != nil {
			return err
		}
		var spec registry.Spec
		if err := json.Unmarshal(data, &spec); err != nil {
			m.Log.Warn("a stored removal is corrupt, and is ignored; restore it from a backup, or delete it", "key", o.Key, "error", err)
			continue
		}
		removed[spec] = true
	}
	return m.checkRemoved(ctx, removed)
}
