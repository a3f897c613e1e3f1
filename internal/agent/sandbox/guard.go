package sandbox

import "syscall"

// Guard decides on the command's writes to shared directories, which are the Writable entries whose Source is their
// Path. The init process performs the system calls that write to a path on the command's behalf, so a decision holds
// whatever the command or the host does to the path or its mounts in the meantime. A Guard requires CanSupervise.
type Guard struct {
	// ShadowDir is the host's directory that has the Source of each Shadow entry.
	ShadowDir string
	// CheckRequest is called, for one request at a time, for the paths that are within a Shadow entry, that end in one
	// of Names, or that have one of DirNames as a component, and for every LinkSymlink, MoveDir and FinishMove. The
	// names are in lower case, and are compared regardless of case.
	CheckRequest    func(Request) Decision
	Names, DirNames []string
}

// Operation is what a Request does to its path.
type Operation uint8

// Values of Operation.
const (
	// WriteFile opens a file for writing, and may create it.
	WriteFile Operation = iota
	// CreateDir creates a directory that does not exist. It is requested only if the name is that of a Shadow entry or
	// one of DirNames, and the command can evade it.
	CreateDir
	// RemovePath removes a file or a directory that exists.
	RemovePath
	// LinkFile uses the path as the source or the target of a rename or a hard link of a regular file, or creates a
	// special file. If the Decision for a rename is EXDEV, the file is moved with WriteFile and RemovePath.
	LinkFile
	// LinkSymlink is LinkFile for a symbolic link, or creates one whose content is Target.
	LinkSymlink
	// MoveDir uses the path as the source or the target of a directory's rename.
	MoveDir
	// FinishMove follows the two MoveDir requests. Target is the directory's new path, or Path after a failure.
	FinishMove
)

// Request describes a write of the command. Path is absolute and has no symbolic links.
type Request struct {
	Operation    Operation
	Path, Target string
}

// Decision answers a Request. The zero value lets the operation change the host's path.
type Decision struct {
	// Errno denies the operation, if it is not zero.
	Errno syscall.Errno
	// Shadow is an entry that contains the path, if its Path is set. It is mounted if necessary, and the operation
	// changes its Source instead. Its Path and its Source must exist and have the same type.
	Shadow Entry
	// IsDone means that the guard has performed a CreateDir or a RemovePath itself.
	IsDone bool
}
