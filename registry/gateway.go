package registry

// Headers between the mirror and the proxies of `offing run`, `offing exec` and `offing check --fix`, in canonical form.
const (
	// BaseURLHeader is a request header with the gateway's own root URL, such as "http://127.0.0.1:7447/". Links in
	// the response then start with that URL, and Request.ViaGateway is true.
	BaseURLHeader = "Offing-Base-Url"
	// PublicURLHeader is a request header with the Request.BaseURL for a request that the client sent to a public
	// registry, such as "https://registry.test/". If it is empty, the client addressed the mirror, and links keep the
	// mirror's own URL. In both cases Request.ViaGateway is true.
	PublicURLHeader = "Offing-Public-Url"
	// PinsHeader is a request header with NAME@VERSION elements, separated by spaces. The index of a package that it
	// names lists only those versions, so that a resolver selects them. It never allows the download of a package file.
	PinsHeader = "Offing-Pins"
	// PackageHeader is a response header for the gateway with the package and version of a served file.
	PackageHeader = "Offing-Package"
	// DenialHeader is a response header for the gateway with the result of DeniedError.FormatSummary.
	DenialHeader = "Offing-Denial"
)
