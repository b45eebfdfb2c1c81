package health

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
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
}

func newProber(check config.Check, target netip.AddrPort) *prober {
	return &prober{check: check, target: target, hangups: make(chan struct{}, 1)}
}

func (p *prober) close() {
	if p.transport != nil {
		p.transport.CloseIdleConnections()
	}
}

func (p *prober) probe(ctx context.Context) attempt {
	ctx, cancel := context.WithTimeout(ctx, p.check.Timeout)
	defer cancel()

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
	dialer := net.Dialer{Control: abandonHandshake, KeepAlive: -1}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, p.target)
	if err != nil {
		return false, err
	}
	source, ok := conn.LocalAddr().(*net.TCPAddr)
	local = p.target.Addr().IsLoopback() || ok && source.AddrPort().Addr().Unmap() == p.target.Addr().Unmap()
	return local, conn.Close()
}

// abandonHandshake delays the handshake's last ACK and makes close send a reset. The server's kernel then drops the
// connection before it is accepted: the server logs no failed TLS handshake, and nothing stays in TIME_WAIT.
func abandonHandshake(_, _ string, conn syscall.RawConn) error {
	var optionErr error
	err := conn.Control(func(fd uintptr) {
		optionErr = errors.Join(
			unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0),
			unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		)
	})
	return errors.Join(err, optionErr)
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
	return &watchedConn{Conn: conn, hangups: p.hangups}, nil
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

// watchedConn signals when it is closed, which the transport does as soon as the server hangs up.
type watchedConn struct {
	net.Conn
	hangups chan<- struct{}
}

func (c *watchedConn) Close() error {
	select {
	case c.hangups <- struct{}{}:
	default:
	}
	return c.Conn.Close()
}
