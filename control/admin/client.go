package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"syscall"
	"time"
)

// ErrNoAgent means that no agent is running on this host.
var ErrNoAgent = errors.New("no agent is running on this host")

// A Client is an Agent in another process.
type Client struct{}

// Status asks for the agent's status.
func (Client) Status(ctx context.Context) (status Status, err error) {
	body, err := call(ctx, http.MethodGet, "/status", nil)
	if err == nil {
		err = json.Unmarshal(body, &status)
	}
	return status, err
}

// SetDrained drains or undrains the agent's node.
func (Client) SetDrained(ctx context.Context, drained bool) error {
	path := "/undrain"
	if drained {
		path = "/drain"
	}
	_, err := call(ctx, http.MethodPost, path, nil)
	return err
}

func call(ctx context.Context, method, path string, content []byte) ([]byte, error) {
	client := http.Client{
		Timeout: requestTimeout + time.Second,
		Transport: &http.Transport{
			DisableKeepAlives: true,
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "unix", SocketPath)
			},
		},
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://xdplb"+path, bytes.NewReader(content))
	if err != nil {
		return nil, err
	}

	response, err := client.Do(request)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, ErrNoAgent
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("only root may open %s: use sudo", SocketPath)
	case err != nil:
		return nil, fmt.Errorf("the agent does not answer; `xdplb maps dump` works without it: %w", errors.Unwrap(err))
	}
	defer response.Body.Close()

	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = errors.New(strings.TrimSpace(string(body)))
	}
	return body, err
}
