package hook

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"unicode"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/printable"
)

const maxHeaderSize = 16 << 10

// authorityBundles are where the distributions keep the authorities that they trust.
var authorityBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// post names only the URL's host in its errors, since a webhook's path is often its secret.
func (h Host) post(ctx context.Context, hook config.Notify, notice Notice) error {
	request, err := newRequest(ctx, hook, notice)
	if err != nil {
		return err
	}
	transport := &http.Transport{DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderSize}
	defer transport.CloseIdleConnections() // It also ends a dial that the timeout has left behind.
	if request.URL.Scheme == "https" {
		authorities, err := h.authorities(hook.CAFile)
		if err != nil {
			return err
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: authorities}
	}

	// Unlike a client, a transport follows no redirects.
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("%s: %w", request.URL.Host, err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 == 2 {
		return nil
	}
	var body []byte
	if response.StatusCode != http.StatusSwitchingProtocols { // Its body is the bare connection, which no timeout ends.
		body, _ = io.ReadAll(io.LimitReader(response.Body, maxShownOutput))
	}
	answer := printable.Line(strings.TrimSpace(string(body)), maxShownOutput)
	return errors.New(strings.TrimSuffix(fmt.Sprintf("%s answered %d: %s", request.URL.Host, response.StatusCode, answer), ": "))
}

func newRequest(ctx context.Context, hook config.Notify, notice Notice) (*http.Request, error) {
	body, err := json.Marshal(notice)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, hook.URL, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "xdplb")
	if hook.TokenFile == "" {
		return request, nil
	}

	content, err := readFile(openOwn, hook.TokenFile)
	if err != nil {
		return nil, fmt.Errorf("tokenFile: %w", err)
	}
	token := strings.TrimSpace(string(content))
	if token == "" || strings.ContainsFunc(token, unicode.IsControl) {
		return nil, fmt.Errorf("tokenFile %s must hold a token on one line", hook.TokenFile)
	}
	request.Header.Set("Authorization", "Bearer "+token)
	return request, nil
}

func (h Host) authorities(caFile string) (*x509.CertPool, error) {
	pool := x509.NewCertPool()
	if caFile != "" {
		content, err := readFile(openOwn, caFile)
		if err != nil {
			return nil, fmt.Errorf("caFile: %w", err)
		}
		if !pool.AppendCertsFromPEM(content) {
			return nil, fmt.Errorf("caFile %s holds no PEM certificate", caFile)
		}
		return pool, nil
	}
	if h.Root == "" {
		return x509.SystemCertPool()
	}
	for _, bundle := range authorityBundles {
		if content, err := readFile(h.open, bundle); err == nil && pool.AppendCertsFromPEM(content) {
			return pool, nil
		}
	}
	return nil, errors.New("the host has no bundle of certificate authorities; set `caFile`")
}
