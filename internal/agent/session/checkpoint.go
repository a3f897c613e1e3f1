package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"offing/internal/agent/checkpoint"
	"offing/internal/config"
)

// CheckpointConfig is the [run.checkpoint] section. A zero value selects the default.
type CheckpointConfig struct {
	MaxAge config.Duration `toml:"max_age"`
	// MaxSize applies to each workspace's checkpoints together.
	MaxSize config.Size `toml:"max_size"`
	// MaxDirectorySize limits the files that are in no repository.
	MaxDirectorySize config.Size `toml:"max_directory_size"`
}

const (
	defaultCheckpointMaxAge  = 14 * 24 * time.Hour
	defaultCheckpointMaxSize = 5 << 30
	defaultMaxDirectorySize  = 1 << 30
	checkpointsDirName       = "checkpoints"
)

func newCheckpointOptions(stateDir, storeName string, roots []string, git hostGit, messages io.Writer) *checkpoint.Options {
	placeholders := newPlaceholderSet(stateDir)
	return &checkpoint.Options{
		StoreDir: filepath.Join(stateDir, checkpointsDirName, storeName), Roots: roots, Messages: messages,
		RunGit: func(dir string, args ...string) ([]string, error) {
			output, err := git.runCommand(dir, "", args...)
			return strings.Split(strings.TrimSuffix(output, "\x00"), "\x00"), err
		},
		IsTemporary: func(path string) bool {
			if !pathExists(placeholders.getMarkerPath(path)) {
				return false
			}
			info, err := os.Lstat(path)
			return err == nil && info.ModTime().Equal(placeholderTime)
		},
	}
}

// saveCheckpoint saves the workspace as checkpoint id, and prunes the checkpoints of all workspaces.
func (m *mountPlan) saveCheckpoint(ctx context.Context, opts *Options, id string) error {
	cfg, roots := opts.Config.Run.Checkpoint, []string{m.workspace}
	if m.git.externalDir != "" {
		roots = append(roots, m.git.externalDir)
	}
	options := newCheckpointOptions(m.stateDir, filepath.Base(m.workspaceStateDir), roots, m.guard.Git, opts.Messages)
	options.MaxDirectorySize = cmp.Or(int64(cfg.MaxDirectorySize), defaultMaxDirectorySize)
	if err := checkpoint.SaveWorkspace(ctx, options, id); errors.Is(err, checkpoint.ErrTooLarge) {
		return fmt.Errorf("%w; pass --no-checkpoint to run without one, or raise run.checkpoint.max_directory_size", err)
	} else if err != nil {
		return fmt.Errorf("save a checkpoint in %s: %w; pass --no-checkpoint to run without one", options.StoreDir, err)
	}
	maxAge, maxSize := cmp.Or(time.Duration(cfg.MaxAge), defaultCheckpointMaxAge), cmp.Or(int64(cfg.MaxSize), defaultCheckpointMaxSize)
	if err := checkpoint.PruneStores(filepath.Dir(options.StoreDir), maxAge, maxSize, time.Now()); err != nil {
		printNotices(opts.Messages, "prune the checkpoints: ", []string{err.Error()})
	}
	return nil
}

// RestoreResult describes a restored checkpoint.
type RestoreResult struct {
	checkpoint.Result
	Workspace string
	// BackupID is the checkpoint of the state before the restore.
	BackupID string
}

// RestoreCheckpoint returns a workspace to its state before session id, from any current directory. It fails if a
// session is live in that workspace. Warnings are written to messages.
func RestoreCheckpoint(ctx context.Context, id string, messages io.Writer) (result RestoreResult, err error) {
	stateDir := getStateDir()
	storeDir, roots, err := checkpoint.FindStore(filepath.Join(stateDir, checkpointsDirName), id)
	if errors.Is(err, checkpoint.ErrNotFound) {
		return result, fmt.Errorf("%q has no checkpoint on this machine: it was pruned, or the run had --no-checkpoint; an ID looks like run-k3v7tq2mxa, and is in the run's summary", id)
	} else if err != nil {
		return result, err
	}
	result.Workspace, result.BackupID = roots[0], "restore-"+strings.ToLower(rand.Text()[:10])
	for _, root := range roots {
		if resolved := resolveSymlinks(root); resolved != root {
			return result, fmt.Errorf("%s now leads to %s; remove the symbolic link, and restore again", root, resolved)
		}
	}
	unlock, err := newPlaceholderSet(stateDir).acquireLock()
	if err != nil {
		return result, err
	}
	workspaceStateDir := filepath.Join(stateDir, filepath.Base(storeDir))
	liveIDs := recoverSessions(workspaceStateDir)
	printSavedNotices(messages, workspaceStateDir)
	unlock()
	if len(liveIDs) > 0 {
		return result, fmt.Errorf("%s is still running in %s; end it, and restore again", strings.Join(liveIDs, ", "), roots[0])
	}
	result.Result, err = checkpoint.RestoreWorkspace(ctx, newCheckpointOptions(stateDir, filepath.Base(storeDir), roots, findHostGit(roots), messages), id, result.BackupID)
	return result, err
}
