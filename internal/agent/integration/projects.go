package integration

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// ListProjectDirs returns the directories whose configuration may apply to an agent that runs in dir: dir itself and,
// inside a git work tree, its ancestors up to the root of that tree.
func ListProjectDirs(dir string) []string {
	if dir == "" {
		return nil
	}
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	for dirs := []string{dir}; ; {
		top := dirs[len(dirs)-1]
		if _, err := os.Lstat(filepath.Join(top, ".git")); err == nil {
			return dirs
		}
		if top == filepath.Dir(top) {
			return dirs[:1]
		}
		dirs = append(dirs, filepath.Dir(top))
	}
}

// ProjectSet collects the directories in which a user's agents run. It never removes one, so an agent cannot hide a
// project by editing its own project list.
type ProjectSet struct {
	dirs  []string
	added map[string]bool
	// modTimes has the modification time of each file when it was last parsed. A file can be several megabytes, so it
	// is parsed again only after a change.
	modTimes map[string]time.Time
}

// NewProjectSet returns a set that initially contains dirs.
func NewProjectSet(dirs ...string) *ProjectSet {
	p := &ProjectSet{added: map[string]bool{}, modTimes: map[string]time.Time{}}
	for _, dir := range dirs {
		p.addProject(dir)
	}
	return p
}

// ListDirs returns the directories found so far.
func (p *ProjectSet) ListDirs() []string { return p.dirs }

func (p *ProjectSet) addProject(project string) {
	if p.added[project] {
		return
	}
	if info, err := os.Stat(project); err != nil || !info.IsDir() {
		return
	}
	p.added[project] = true
	for _, dir := range ListProjectDirs(project) {
		if !slices.Contains(p.dirs, dir) {
			p.dirs = append(p.dirs, dir)
		}
	}
}

// DiscoverProjects adds the projects that hook's agent has recorded, including those of its running sessions.
func (p *ProjectSet) DiscoverProjects(hook Registration) {
	if listRecords := hook.Agent.GetDescriptor().listProjectRecords; listRecords != nil {
		for _, path := range listRecords(hook.Dir) {
			p.scanFile(path)
		}
	}
}

// scanFile adds the projects listed in the file at path. It ignores errors, because the agent may be writing the file.
func (p *ProjectSet) scanFile(path string) {
	info, err := os.Stat(path)
	if err != nil || info.ModTime().Equal(p.modTimes[path]) {
		return
	}
	data, err := readFile(path)
	if err == nil && filepath.Ext(path) == ".toml" {
		data, err = convertTOMLToJSON(data)
	}
	var list struct {
		Projects map[string]struct{} `json:"projects"`
		Cwd      string              `json:"cwd"`
	}
	if err != nil || json.Unmarshal(data, &list, jsontext.AllowInvalidUTF8(true)) != nil {
		return
	}
	p.modTimes[path] = info.ModTime()
	p.addProject(list.Cwd)
	for dir := range list.Projects {
		p.addProject(dir)
	}
}
