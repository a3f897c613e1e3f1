package ecosystem

// ComponentStatus is the health of one component, shown as a row on the dashboard.
type ComponentStatus struct {
	Name  string
	Level StatusLevel
	Text  string
}

// StatusLevel is the severity of a ComponentStatus. Its values are the dashboard's CSS classes.
type StatusLevel string

// The values of StatusLevel. The dashboard also shows StatusWarning and StatusError as a banner.
const (
	StatusOK      StatusLevel = "success"
	StatusNotice  StatusLevel = "pending"
	StatusWarning StatusLevel = "warning"
	StatusError   StatusLevel = "error"
)
