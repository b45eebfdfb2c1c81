package health

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/handshake"
)

const (
	maxHeaderSize = 16 << 10
	maxBodySize   = 16 << 10 // several times an apiserver's full list of checks

	// connectionLife bounds how long a kept connection can hide an expired certificate or a failing handshake.
	connectionLife = time.Minute
)

// prober performs single checks, keeping an HTTP connection between them because a TLS handshake costs far more
// than a request.
type prober struct {
	check       config.Check
	target      netip.AddrPort
	credentials credentials
	transport   *http.Transport // nil until the first request
	renewAt     time.Time       // when to give up the kept connection
	hangups     chan struct{}   // signalled when a kept connection ends
	kept        atomic.Int32    // how many connections are open

	onUnanswered func(bool)    // may be nil
	roundTrip    time.Duration // of recent handshakes
	silence      *silence      // nil while the target answers
}

func newProber(check config.Check, target netip.AddrPort) *prober {
	return &prober{check: check, target: target, hangups: make(chan struct{}, 1)}
}

func (p *prober) close() {
	p.silence.stop()
	if p.transport != nil {
		p.transport.CloseIdleConnections()
	}
}

func (p *prober) probe(ctx context.Context) attempt {
	ctx, cancel := context.WithTimeout(ctx, p.check.Timeout)
	defer cancel()

	if p.check.Type == checkLocalUDP {
		return offerDatagram(ctx, p.target)
	}
	// A kept connection outlives its listener, and it is new connections that the verdict is about.
	local, err := p.connect(ctx)
	if err != nil {
		return connectFailure(err)
	}
	if p.check.Type == config.CheckTCP {
		return pass()
	}
	return p.ask(ctx, local)
}

// ask sends the request with the newest usable credentials.
func (p *prober) ask(ctx context.Context, local bool) attempt {
	if p.check.TokenFile != "" && p.check.CAFile == "" && !local {
		return failure("tokenFile is sent to another machine only over https with a caFile")
	}

	changed, err := p.credentials.refresh(p.check)
	if err != nil && p.transport == nil {
		return failure(err.Error())
	}
	if now := time.Now(); changed || now.After(p.renewAt) {
		p.close()
		p.transport, p.renewAt = p.newTransport(), now.Add(connectionLife)
	}
	seen := p.request(ctx)
	if err != nil && seen.result == failed {
		seen.status.Reason = reason(err.Error() + "; " + seen.status.Reason)
	}
	return seen
}

// knock only asks whether something listens.
func (p *prober) knock(ctx context.Context) attempt {
	ctx, cancel := context.WithTimeout(ctx, p.check.Timeout)
	defer cancel()
	if _, err := p.connect(ctx); err != nil {
		return connectFailure(err)
	}
	return pass()
}

// connect starts a TCP handshake and abandons it once the target has answered. It reports whether the target is
// this machine.
func (p *prober) connect(ctx context.Context) (local bool, err error) {
	type ending struct {
		source netip.Addr
		err    error
	}
	start, ended := time.Now(), make(chan ending, 1)
	go func() {
		source, err := handshake.Try(ctx, p.target)
		ended <- ending{source, err}
	}()

	overdue := time.NewTimer(p.patience())
	defer overdue.Stop()
	var end ending
	select {
	case end = <-ended:
	case <-overdue.C:
		p.beginSilence()
		end = <-ended
	}

	switch {
	case end.err == nil, errors.Is(end.err, syscall.ECONNREFUSED):
		p.endSilence(time.Since(start))
	case connectFailure(end.err).status.Unreachable:
		p.beginSilence()
	}
	target := p.target.Addr().Unmap()
	return target.IsLoopback() || end.source == target, end.err
}

// newTransport returns a transport that speaks HTTP/1.1 and uses no proxy.
func (p *prober) newTransport() *http.Transport {
	return &http.Transport{
		DialContext:            p.dial,
		TLSClientConfig:        p.credentials.tls,
		TLSHandshakeTimeout:    p.check.Timeout,
		DisableCompression:     true,
		MaxIdleConnsPerHost:    1,
		MaxResponseHeaderBytes: maxHeaderSize,
	}
}

func (p *prober) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: p.check.Timeout}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, p.target)
	if err != nil {
		return nil, err
	}
	p.kept.Add(1)
	return &watchedConn{Conn: conn, onClose: sync.OnceFunc(p.noteHangup)}, nil
}

func (p *prober) request(ctx context.Context) attempt {
	host := netip.AddrPortFrom(p.target.Addr().WithZone(""), p.target.Port())
	url := string(p.check.Type) + "://" + host.String() + p.check.Path
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return failure(err.Error())
	}
	request.Header.Set("User-Agent", "xdplb")
	if p.credentials.token != "" {
		request.Header.Set("Authorization", "Bearer "+p.credentials.token)
	}

	// Unlike a client, a transport follows no redirects.
	response, err := p.transport.RoundTrip(request)
	if err != nil {
		return requestFailure(request.URL.Path, err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusSwitchingProtocols {
		// Its body is the bare connection, and no timeout applies to that.
		return answer(request.URL.Path, response.StatusCode, "")
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBodySize))
	if err != nil && isSuccess(response.StatusCode) {
		return requestFailure(request.URL.Path, err)
	}
	return answer(request.URL.Path, response.StatusCode, string(body))
}

func (p *prober) noteHangup() {
	p.kept.Add(-1)
	select {
	case p.hangups <- struct{}{}:
	default:
	}
}

// watchedConn tells when it is closed, which the transport does as soon as the server hangs up.
type watchedConn struct {
	net.Conn
	onClose func()
}

func (c *watchedConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}
