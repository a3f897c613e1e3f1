package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/dustin/go-humanize"

	"offing/internal/lib/sanitize"
)

// fileList has the files and directories that a checkpoint covers. None of them is below a symbolic link.
type fileList struct {
	opts  *Options
	files []listedFile
	// restoreTarget has the files of the checkpoint that is being restored, or is nil.
	restoreTarget map[location]*fileRecord
	// isRealDir caches whether a location and all its ancestors are directories.
	isRealDir map[location]bool
}

type listedFile struct {
	location       location
	isInRepository bool
	// objectsDir is the path of the object database if the file is a loose object or part of a pack.
	objectsDir string
}

// listWorkspace lists the workspace. If restoreTarget is not nil, a repository that it lacks is listed as a plain
// directory, so that both have the same files omitted.
func listWorkspace(opts *Options, restoreTarget map[location]*fileRecord) *fileList {
	l := &fileList{opts: opts, restoreTarget: restoreTarget, isRealDir: map[location]bool{}}
	l.addDirectory(".")
	for root := 1; root < len(opts.Roots); root++ {
		l.addTree(location{root, "."})
	}
	return l
}

func (l *fileList) getAbsolutePath(at location) string {
	return l.opts.Roots[at.Root] + string(filepath.Separator) + at.Path
}

func (at location) getChild(name string) location {
	if at.Path == "." {
		return location{at.Root, name}
	}
	return location{at.Root, at.Path + string(filepath.Separator) + name}
}

func (at location) getParent() location { return location{at.Root, filepath.Dir(at.Path)} }

func (l *fileList) readDir(at location) []fs.DirEntry {
	entries, err := os.ReadDir(l.getAbsolutePath(at))
	warnUnreadable(l.opts, err)
	return entries
}

// addDirectory adds the content of the workspace's directory dir. Outside a repository there are no ignore rules, so it
// omits installed dependencies and caches.
func (l *fileList) addDirectory(dir string) {
	at := location{0, dir}
	entries := l.readDir(at)
	hasEntry := func(name string) bool {
		return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == name })
	}
	isWorkTree := hasEntry(".git") && (l.restoreTarget == nil || l.restoreTarget[at.getChild(".git")] != nil)
	if isWorkTree && l.addWorkTree(at) || dir != "." && (hasEntry("CACHEDIR.TAG") || hasEntry("pyvenv.cfg")) {
		return
	}
	if dir != "." {
		l.files = append(l.files, listedFile{location: at})
	}
	for _, entry := range entries {
		switch child := at.getChild(entry.Name()); {
		case !entry.IsDir():
			l.files = append(l.files, listedFile{location: child})
		case entry.Name() == ".git":
			l.addTree(child)
		case entry.Name() != "node_modules":
			l.addDirectory(child.Path)
		}
	}
}

// addWorkTree adds tree's .git and the files that git does not ignore. It returns false, and adds nothing, if git
// cannot read the repository.
func (l *fileList) addWorkTree(tree location) bool {
	var lines []string
	result := make(chan error)
	go func() {
		var err error
		lines, err = l.opts.RunGit(l.getAbsolutePath(tree), "--git-dir=.git", "--work-tree=.", "ls-files", "-z", "-t", "--stage", "--cached", "--others", "--exclude-standard")
		result <- err
	}()
	fileCount := len(l.files)
	l.addTree(tree.getChild(".git"))
	if <-result != nil {
		l.files = l.files[:fileCount]
		return false
	}
	var previousName string
	for _, line := range lines {
		// A line is "? PATH" for an untracked file or repository, and otherwise "TAG MODE OBJECT STAGE\tPATH".
		name, isUntracked := strings.CutPrefix(line, "? ")
		if !isUntracked {
			_, name, _ = strings.Cut(line, "\t")
		}
		name, isRepository := strings.CutSuffix(name, "/")
		at := tree.getChild(name)
		if name == previousName || !filepath.IsLocal(name) || !l.checkRealDir(at.getParent()) {
			continue
		}
		previousName = name // A conflicted path has a line for each stage.
		if (isRepository || !isUntracked && strings.HasPrefix(line[1:], " 160000 ")) && at != tree && l.checkRealDir(at) {
			l.addDirectory(at.Path)
		} else {
			l.files = append(l.files, listedFile{location: at, isInRepository: true})
		}
	}
	return true
}

func (l *fileList) checkRealDir(at location) bool {
	isReal, ok := l.isRealDir[at]
	if !ok {
		info, err := os.Lstat(l.getAbsolutePath(at))
		isReal = at.Path == "." || err == nil && info.IsDir() && l.checkRealDir(at.getParent())
		l.isRealDir[at] = isReal
	}
	return isReal
}

// addTree adds at and everything below it, except git's records of work trees elsewhere. It adds git's lock files only
// for a restore, which removes them.
func (l *fileList) addTree(at location) {
	parent, name := at.getParent(), filepath.Base(at.Path)
	if filepath.Base(parent.Path) == "worktrees" {
		file := l.getAbsolutePath(at.getChild("gitdir"))
		if f, err := statFile(file); err == nil && f.Mode.IsRegular() && f.Size < 1<<16 {
			content, _ := os.ReadFile(file)
			dotGit := string(content)
			if !filepath.IsAbs(dotGit) {
				dotGit = filepath.Join(filepath.Dir(file), dotGit)
			}
			if !strings.HasPrefix(dotGit, l.opts.Roots[0]+string(filepath.Separator)) {
				return
			}
		}
	}
	if at.Path != "." {
		l.files = append(l.files, listedFile{location: at, isInRepository: true})
	}
	if !l.checkRealDir(at) {
		return
	}
	var objectsDir string
	if filepath.Base(parent.Path) == "objects" && (len(name) == 2 || name == "pack") {
		objectsDir = parent.Path
	}
	for _, entry := range l.readDir(at) {
		child := listedFile{location: at.getChild(entry.Name()), isInRepository: true}
		if len(entry.Name()) >= minObjectNameLength {
			child.objectsDir = objectsDir
		}
		if entry.IsDir() {
			l.addTree(child.location)
		} else if !strings.HasSuffix(entry.Name(), ".lock") || l.restoreTarget != nil {
			l.files = append(l.files, child)
		}
	}
}

// minObjectNameLength is the length of a SHA-1 loose object's file name.
const minObjectNameLength = 38

// addOverwrittenFiles adds what a restore would overwrite, even if git now ignores it.
func (l *fileList) addOverwrittenFiles() {
	if l.restoreTarget == nil {
		return
	}
	for at, f := range l.restoreTarget {
		for !l.checkRealDir(at.getParent()) {
			at = at.getParent()
		}
		if l.checkRealDir(at) && !f.Mode.IsDir() {
			l.addTree(at)
		} else {
			l.files = append(l.files, listedFile{location: at})
		}
	}
	isListed := map[location]bool{}
	l.files = slices.DeleteFunc(l.files, func(f listedFile) bool {
		isDuplicate := isListed[f.location]
		isListed[f.location] = true
		return isDuplicate
	})
	slices.SortFunc(l.files, func(a, b listedFile) int { return strings.Compare(a.location.Path, b.location.Path) })
}

// statLocation returns a record without content for at. It is zero if the file is missing or special.
func statLocation(roots []string, at location) fileRecord {
	f, err := statFile(roots[at.Root] + string(filepath.Separator) + at.Path)
	if err == nil {
		f.Location = at
	}
	return f
}

// statFiles returns the statLocation of each of files. If skipsObjects is true, a git object keeps its record.
func statFiles(roots []string, files []fileRecord, skipsObjects bool) []fileRecord {
	records, workerCount := make([]fileRecord, len(files)), runtime.GOMAXPROCS(0)
	var workers sync.WaitGroup
	for worker := range workerCount {
		workers.Go(func() {
			for i := worker * len(records) / workerCount; i < (worker+1)*len(records)/workerCount; i++ {
				if records[i] = files[i]; !skipsObjects || !files[i].IsObject {
					records[i] = statLocation(roots, files[i].Location)
				}
			}
		})
	}
	workers.Wait()
	return records
}

func warnUnreadable(opts *Options, err error) {
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		fmt.Fprintln(opts.Messages, "offing: omitted from the checkpoint:", sanitize.ReplaceUnprintable(err.Error()))
	}
}

func formatSize(size int64) string { return humanize.IBytes(uint64(size)) }
