// Package identity tests OIDC identities and single sign-on with the offing binary, real package managers, a real
// OpenID provider and a browser.
package identity
