package workload

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"log"
	"net"
	"net/http"
	"time"
)

// handoff is a listener that yields only the connections sent to it.
type handoff struct {
	net.Listener
	conns chan net.Conn
}

func (h handoff) Accept() (net.Conn, error) { return <-h.conns, nil }

func (s *server) startHTTPS(listener net.Listener) error {
	certificate, err := SelfSigned(s.name)
	if err != nil {
		return fmt.Errorf("make a certificate: %w", err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		status := int(s.readyz.Load())
		w.WriteHeader(status)
		fmt.Fprintln(w, http.StatusText(status))
	})
	https := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: time.Minute,
		TLSConfig:         &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12},
	}
	s.https = handoff{listener, make(chan net.Conn)}
	go func() { log.Fatal(https.ServeTLS(s.https, "", "")) }()
	return nil
}

// SelfSigned returns a certificate with that common name.
func SelfSigned(name string) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-time.Hour),
		NotAfter:  time.Now().AddDate(1, 0, 0),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
