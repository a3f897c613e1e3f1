package maintenance

import "io/fs"

// isOwnedByCurrentUser always returns true on Windows, because new files inherit their directory's ACL.
func isOwnedByCurrentUser(fs.FileInfo) bool { return true }
