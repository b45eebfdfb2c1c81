package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"syscall"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/workload"
)

// A Node is a host with xdplb installed at its default paths.
type Node struct {
	*lab.Host
	// Binary and Flags make the command line of the next agent.
	Binary string
	Flags  []string

	Agent   *lab.Process      // the latest
	Backend *workload.Backend // nil until Start
	agents  []*lab.Process
}

// Configure replaces the config file, after opening the ports that its services need.
func (n *Node) Configure(text string) error {
	return errors.Join(n.openServicePorts(text), n.WriteFile(config.DefaultPath, []byte(text), 0o644))
}

// Start starts the backend and the agent.
func (n *Node) Start() (err error) {
	if n.Backend == nil {
		n.Backend, err = workload.StartBackend(n.Host, workload.BackendConfig{})
	} else {
		err = n.Backend.Restart()
	}
	if err != nil {
		return err
	}
	return n.StartAgent()
}

// Boot powers the host on and starts it.
func (n *Node) Boot() error {
	if err := n.PowerOn(); err != nil {
		return err
	}
	return n.Start()
}

// StartAgent starts `xdplb run`, and does not wait for it.
func (n *Node) StartAgent() error {
	agent, err := n.Host.Start(lab.Cmd(n.Binary, append([]string{"run", "--config", config.DefaultPath}, n.Flags...)...))
	if err == nil {
		n.Agent, n.agents = agent, append(n.agents, agent)
	}
	return err
}

// StopAgent sends SIGTERM and waits for a clean exit.
func (n *Node) StopAgent(ctx context.Context) error {
	if err := n.Agent.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	result, err := n.Agent.Wait(ctx)
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("the agent on %s exited with code %d", n.Name(), result.ExitCode)
	}
	return err
}

// Xdplb runs a command to its end.
func (n *Node) Xdplb(ctx context.Context, args ...string) (lab.Result, error) {
	return n.Run(ctx, lab.Cmd(n.Binary, args...))
}

// Status runs `xdplb status`.
func (n *Node) Status(ctx context.Context) (status admin.Status, err error) {
	result, err := n.Xdplb(ctx, "status", "-o", "json")
	if err == nil && json.Unmarshal([]byte(result.Stdout), &status) != nil {
		err = fmt.Errorf("no status from %s: %s", n.Name(), result.Stderr)
	}
	return status, err
}

// Monitoring gets a page from the agent's default metrics address.
func (n *Node) Monitoring(ctx context.Context, path string) (string, error) {
	return Get(ctx, n.Host, netip.MustParseAddrPort("127.0.0.1:7462"), path)
}

// Get has a host get a page over plain HTTP.
func Get(ctx context.Context, from *lab.Host, server netip.AddrPort, path string) (string, error) {
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(_ context.Context, network, _ string) (net.Conn, error) {
			return from.Dial(ctx, network, server)
		},
	}}
	response, err := client.Get("http://" + server.String() + path)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s on %s: %s: %s", path, from.Name(), response.Status, body)
	}
	return string(body), err
}

// Lines returns what all of the node's agents have written, oldest first.
func (n *Node) Lines() (lines []lab.Line) {
	for _, agent := range n.agents {
		lines = append(lines, agent.Lines()...)
	}
	return lines
}

// Log returns Lines as text.
func (n *Node) Log() string {
	var log strings.Builder
	for _, agent := range n.agents {
		log.WriteString(agent.Output())
	}
	return log.String()
}
