package egress

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"sync"
	"time"
)

const (
	// certificateLifetime must exceed the duration of any session. The key ceases to exist when the session ends.
	certificateLifetime = 365 * 24 * time.Hour
	// clockTolerance is how far the clock may step back before the certificates are not yet valid.
	clockTolerance = 24 * time.Hour
)

// Authority is the certificate authority of one session. Its keys exist only in this process's memory. It is safe for
// concurrent use.
type Authority struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey

	mu            sync.Mutex
	configsByHost map[string]*tls.Config
}

// NewAuthority creates a certificate authority whose subject contains sessionID.
func NewAuthority(sessionID string) (*Authority, error) {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "Offing " + sessionID}, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}
	a := &Authority{configsByHost: map[string]*tls.Config{}}
	der, key, err := a.issueCertificate(template)
	if err == nil {
		a.key = key
		a.certificate, err = x509.ParseCertificate(der)
	}
	if err != nil {
		return nil, fmt.Errorf("create the session's certificate authority: %w", err)
	}
	return a, nil
}

// EncodeCertificate returns the CA certificate in PEM.
func (a *Authority) EncodeCertificate() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: certificateBlockType, Bytes: a.certificate.Raw})
}

// issueCertificate signs template for a new key. The certificate is self-signed if a has no key yet.
func (a *Authority) issueCertificate(template *x509.Certificate) (der []byte, key *ecdsa.PrivateKey, err error) {
	if key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, nil, err
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-clockTolerance), time.Now().Add(certificateLifetime)
	issuer, issuerKey := a.certificate, a.key
	if issuerKey == nil {
		issuer, issuerKey = template, key
	}
	der, err = x509.CreateCertificate(rand.Reader, template, issuer, key.Public(), issuerKey)
	return der, key, err
}

// getServerConfig returns the TLS configuration for host. It offers only HTTP/1.1, because HTTP/2 has no reason
// phrase, which is all that many clients print of a denial.
func (a *Authority) getServerConfig(host string) (*tls.Config, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if config := a.configsByHost[host]; config != nil {
		return config, nil
	}
	template := &x509.Certificate{
		Subject:  pkix.Name{Organization: []string{"Offing"}},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, key, err := a.issueCertificate(template)
	if err != nil {
		return nil, err
	}
	a.configsByHost[host] = &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, NextProtos: []string{"http/1.1"},
		DynamicRecordSizingDisabled: true, // Small records only help on a lossy network.
	}
	return a.configsByHost[host], nil
}
