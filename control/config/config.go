// Package config turns a file, XDPLB_* variables and flags into a complete and consistent Config, or into an error
// that says where the mistake is and how to mend it. It also reads and makes the shared key.
package config

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// Where the config and the key are looked for unless the user says otherwise.
const (
	DefaultPath    = "/etc/xdplb/config.yaml"
	DefaultKeyFile = "/etc/xdplb/key"
)

// StateDirectory holds what the agent has to know after a reboot.
const StateDirectory = "/var/lib/xdplb"

// The agent's own ports.
const (
	GossipPort         uint16 = 7460
	EchoPort           uint16 = 7461
	DefaultMetricsPort uint16 = 7462
)

// Limits past which a config is refused.
const (
	MaxPeers    = 64
	MaxBackends = 30 // different ones, over all services
	MaxVIPs     = 16
	MaxServices = 64 // over all VIPs
	MaxFileSize = 1 << 20
)

// Config is the validated configuration of one node, with every default filled in.
type Config struct {
	KeyFile        string
	KeyFrom        KeyFrom // empty: the user provides KeyFile
	Interface      string  // empty: the one whose subnet holds the VIP
	Attach         Attach
	Priority       Priority
	Weight         Weight // zero at its default
	Role           Role
	Peers          []Peer
	ProbeInterval  time.Duration
	GoneAfter      time.Duration
	MetricsAddress netip.AddrPort
	BGP            BGP
	VIPs           []VIP
}

// VIP is a virtual address and what is served on it.
type VIP struct {
	Address    netip.Addr // never IPv4-mapped, never with a zone
	Interface  string     // Config.Interface, unless the VIP names its own
	Forwarding Forwarding
	Announce   bool
	AnnounceBy AnnounceBy
	RouteTable RouteTable // zero unless AnnounceBy is AnnounceByRoute
	Notify     Notify
	OnConflict OnConflict
	OtherPorts OtherPorts
	// PreferLocal has a Ready member keep the new connections that a router sends it.
	PreferLocal bool
	Services    []Service // at least one
}

// Service is a port of a VIP that is spread over backends.
type Service struct {
	Name       string
	Port       uint16
	Protocol   table.Protocol
	TargetPort uint16
	Check      Check
	// Backends, if there are any, are the only machines that serve it. They need no agent.
	Backends []Peer
	// ByLoad is `balance: load`: a new connection passes over a backend that has well above its share of open ones.
	ByLoad bool
}

// IsAPIServer reports whether it has, or leads to, the port of kube-apiserver.
func (s Service) IsAPIServer() bool {
	return s.Protocol == table.TCP && (s.Port == apiserverPort || s.TargetPort == apiserverPort)
}

// PortID names it among its VIP's.
func (s Service) PortID() table.PortID { return table.PortID{Number: s.Port, Protocol: s.Protocol} }

// ServesUDP reports whether any service is for UDP.
func (c Config) ServesUDP() bool {
	return slices.ContainsFunc(c.VIPs, func(vip VIP) bool {
		return slices.ContainsFunc(vip.Services, func(s Service) bool { return s.Protocol == table.UDP })
	})
}

// MainService returns the first for TCP, or failing that the first.
func (v VIP) MainService() Service {
	return v.Services[max(0, slices.IndexFunc(v.Services, func(s Service) bool { return s.Protocol == table.TCP }))]
}

// Backends returns each machine that some service lists, once.
func (c Config) Backends() (all []Peer) {
	for _, vip := range c.VIPs {
		for _, service := range vip.Services {
			for _, backend := range service.Backends {
				if !slices.Contains(all, backend) {
					all = append(all, backend)
				}
			}
		}
	}
	return all
}

// Check says how to ask a backend whether it wants new connections. It is comparable with ==.
type Check struct {
	Type      CheckType
	Path      string // for CheckHTTPS and CheckHTTP; may end in a query
	Port      uint16
	Interval  time.Duration
	Timeout   time.Duration
	CAFile    string
	CertFile  string
	KeyFile   string
	TokenFile string
	// Rise and Fall are zero at their defaults. Read them through Thresholds.
	Rise, Fall uint8
	// Overlooked says that an apiserver is checked by TCP only because the file names no type.
	Overlooked bool
}

// Thresholds returns how many checks in a row must pass to restore a backend, and how many must fail to take it out.
func (c Check) Thresholds() (rise, fall int) {
	return int(cmp.Or(c.Rise, defaultRise)), int(cmp.Or(c.Fall, defaultFall))
}

// Peer is another machine, given by exactly one of an address and a DNS name.
type Peer struct {
	Address netip.Addr
	Name    string
}

// String returns the address or the name.
func (p Peer) String() string {
	if p.Address.IsValid() {
		return p.Address.String()
	}
	return p.Name
}

// Priority ranks the members that could hold a VIP. The highest holds it, and 0 never does.
type Priority uint8

// DefaultPriority is the priority of a member that is given none.
const DefaultPriority Priority = 100

// Weight is the size of a member's backends, beside the others'.
type Weight = table.Weight

// The limits of a weight.
const (
	DefaultWeight        = table.DefaultWeight
	MaxWeight     Weight = 1000
)

// The values of balance.
const (
	balanceHash = "hash"
	balanceLoad = "load"
)

// KeyFrom is what a member derives its key file from, if it has none.
type KeyFrom string

// KeyFromKubeadm is the one value of keyFrom. It stands for KubeadmSecretFile.
const KeyFromKubeadm KeyFrom = "kubeadm"

// Attach is the kernel hook that runs the dataplane.
type Attach string

// The values of attach.
const (
	AttachAuto    Attach = "auto"
	AttachNative  Attach = "native"
	AttachGeneric Attach = "generic"
	AttachTC      Attach = "tc"
)

// Role is the part that a node plays.
type Role string

// The values of role.
const (
	RoleMember Role = "member" // may hold a VIP and serve its traffic
	RoleClient Role = "client" // only steers its own connections to the peers
)

// Forwarding is how a VIP's traffic gets from the holder to the backends.
type Forwarding string

// The values of forwarding.
const (
	ForwardingAuto   Forwarding = "auto"
	ForwardingDirect Forwarding = "direct"
	ForwardingTunnel Forwarding = "tunnel"
	ForwardingNAT    Forwarding = "nat"
	ForwardingNone   Forwarding = "none" // failover only: the holder serves everything
)

// OnConflict is what a starting agent does while a stranger answers for the VIP.
type OnConflict string

// The values of onConflict.
const (
	ConflictWait  OnConflict = "wait"
	ConflictClaim OnConflict = "claim"
)

// OtherPorts is what becomes of TCP and UDP traffic for the ports of a VIP that no service lists.
type OtherPorts string

// The values of otherPorts.
const (
	OtherPortsHolder OtherPorts = "holder" // the holder's own stack gets it
	OtherPortsDrop   OtherPorts = "drop"
)

// CheckType is the protocol of a check.
type CheckType string

// The values of a check's type.
const (
	CheckHTTPS CheckType = "https"
	CheckHTTP  CheckType = "http"
	CheckTCP   CheckType = "tcp"
	CheckNone  CheckType = "none"
)
