package config

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	apiserverName        = "kube-apiserver"
	apiserverPort uint16 = 6443

	defaultCheckPath     = "/readyz"
	defaultCheckInterval = 500 * time.Millisecond
	defaultCheckTimeout  = time.Second

	defaultRise, defaultFall, maxThreshold = 2, 1, 100
)

// vips reads the list of VIPs. Here and below, cfg holds the top-level settings.
func (d *decoder) vips(list value, cfg Config) []VIP {
	var vips []VIP
	for _, entry := range d.list(list, MaxVIPs) {
		f := d.mapping(entry, vipSection)
		if !f["address"].given() {
			d.failf(entry, "this VIP has no address; add one, as in %q", vipSection.example)
		}
		vips = d.appendVIP(vips, d.vip(f, cfg), f["address"])
	}
	return vips
}

// chosenVIPs reads bare addresses. One that cfg has too keeps its settings, and any other gets the defaults.
func (d *decoder) chosenVIPs(addresses value, cfg Config) []VIP {
	var vips []VIP
	for _, address := range d.list(addresses, MaxVIPs) {
		var vip VIP
		if i := indexOfVIP(cfg.VIPs, d.vipAddress(address)); i >= 0 {
			vip = cfg.VIPs[i]
		} else {
			vip = d.vip(fields{"address": address}, cfg)
		}
		vips = d.appendVIP(vips, vip, address)
	}
	return vips
}

func (d *decoder) appendVIP(vips []VIP, vip VIP, at value) []VIP {
	if indexOfVIP(vips, vip.Address) >= 0 {
		d.failf(at, "%s is listed twice; give it once, with all its services", vip.Address)
	}
	services := len(vip.Services)
	for _, earlier := range vips {
		services += len(earlier.Services)
	}
	if services > MaxServices {
		d.failf(at, "%s brings the services to %d, and the limit over all VIPs is %d; remove some", vip.Address, services, MaxServices)
	}
	vips = append(vips, vip)
	machines := Config{VIPs: vips}.Backends()
	if len(machines) > MaxBackends {
		d.failf(at, "%s brings the listed backends to %d machines, and the limit is %d; run xdplb on some", vip.Address, len(machines), MaxBackends)
	}
	for _, machine := range machines {
		if indexOfVIP(vips, machine.Address) >= 0 {
			d.failf(at, "%s is a VIP, and also a backend of another; list the machines' own addresses", machine)
		}
	}
	return vips
}

func indexOfVIP(vips []VIP, address netip.Addr) int {
	return slices.IndexFunc(vips, func(vip VIP) bool { return vip.Address == address })
}

func (d *decoder) vip(f fields, cfg Config) VIP {
	vip := VIP{
		Address:     d.vipAddress(f["address"]),
		Interface:   d.interfaceName(f["interface"], cfg.Interface),
		Forwarding:  choice(d, f["forwarding"], ForwardingAuto, ForwardingDirect, ForwardingTunnel, ForwardingNAT, ForwardingNone),
		Announce:    d.boolean(f["announce"], true),
		OnConflict:  choice(d, f["onConflict"], ConflictWait, ConflictClaim),
		OtherPorts:  choice(d, f["otherPorts"], OtherPortsHolder, OtherPortsDrop),
		PreferLocal: d.boolean(f["preferLocal"], false),
	}
	d.announcing(f, &vip)
	if vip.PreferLocal && vip.HasHolder() {
		d.failf(f["preferLocal"], "the holder would keep every connection; it is for a VIP that a router spreads: by bgp, by route, or with announce: false")
	}
	if f["services"].given() {
		vip.Services = d.services(f["services"], vip, cfg)
	} else {
		vip.Services = []Service{apiserver()}
		d.refuseAgentPort(f["address"], apiserverPort, cfg)
	}
	return vip
}

// apiserver is the service of a VIP that lists none.
func apiserver() Service {
	return Service{Name: apiserverName, Port: apiserverPort, TargetPort: apiserverPort, Check: Check{
		Type:     CheckHTTPS,
		Path:     defaultCheckPath,
		Port:     apiserverPort,
		Interval: defaultCheckInterval,
		Timeout:  defaultCheckTimeout,
	}}
}

func (d *decoder) services(list value, vip VIP, cfg Config) []Service {
	var services []Service
	for _, entry := range d.list(list, MaxServices) {
		f := d.mapping(entry, serviceSection)
		service := d.service(entry, f, cfg)
		if service.Protocol == table.UDP {
			d.refuseForUDP(entry, f, vip, cfg)
		}
		service.Backends = d.backends(f["backends"], vip)
		service.ByLoad = choice(d, f["balance"], balanceHash, balanceLoad) == balanceLoad
		if service.ByLoad && (vip.PreferLocal || vip.Forwarding == ForwardingNone) {
			d.failf(f["balance"], "with preferLocal or forwarding: none, the node that a connection reaches keeps it; use hash, or remove that")
		}
		for _, earlier := range services {
			if earlier.PortID() == service.PortID() {
				d.failf(f["port"].or(entry), "port %s is already that of service %s; give each its own", service.PortID(), earlier.Name)
			}
			if earlier.Name == service.Name {
				d.failf(f["name"].or(entry), "this VIP has two services named %s; rename one", service.Name)
			}
		}
		services = append(services, service)
	}
	if len(services) == 0 {
		d.failf(list, "the list is empty; add a service, or remove the key to get %s on port %d", apiserverName, apiserverPort)
	}
	return services
}

func (d *decoder) backends(list value, vip VIP) []Peer {
	backends := d.peers(list, []VIP{vip})
	if len(backends) > 0 && (vip.Forwarding == ForwardingDirect || vip.Forwarding == ForwardingNone) {
		d.failf(list, "machines without an agent are reached by NAT, which forwarding: %s rules out; use auto or nat", vip.Forwarding)
	}
	for _, backend := range backends {
		if backend.Address.IsValid() && backend.Address.Is4() != vip.Address.Is4() {
			d.failf(list, "%s is not of the family of the VIP %s; give the machine's other address", backend, vip.Address)
		}
	}
	return backends
}

func (d *decoder) service(entry value, f fields, cfg Config) Service {
	port := d.port(f["port"], apiserverPort)
	target := d.port(f["targetPort"], port)
	d.refuseAgentPort(f["port"].or(entry), port, cfg)
	d.refuseAgentPort(f["targetPort"].or(entry), target, cfg)

	service := Service{Name: apiserverName, Port: port, TargetPort: target}
	if choice(d, f["protocol"], table.TCP.String(), table.UDP.String()) == table.UDP.String() {
		service.Protocol = table.UDP
	}
	if service.PortID() != apiserver().PortID() {
		service.Name = fmt.Sprintf("%s-%d", service.Protocol, port)
	}
	service.Name = d.serviceName(f["name"], service.Name)
	check := d.mapping(f["check"], checkSection)
	service.Check = d.check(check, target, cfg)
	service.Check.Overlooked = service.IsAPIServer() && service.Check.Port == target && !check["type"].given()
	if service.Protocol == table.UDP && !f["check"].given() {
		service.Check.Type = CheckNone // Its server need have no TCP port.
	}
	return service
}

func (d *decoder) refuseForUDP(entry value, f fields, vip VIP, cfg Config) {
	switch {
	case !f["port"].given():
		d.failf(entry, "a UDP service has no default port; add one, as in %q", "port: 53")
	case vip.Forwarding == ForwardingNAT:
		d.failf(f["protocol"], "forwarding: nat carries no UDP; use auto, or give this service another VIP")
	case f["backends"].given():
		d.failf(f["backends"], "listed machines are reached by NAT, which carries no UDP; run xdplb on them, and remove the list")
	case choice(d, f["balance"], balanceHash, balanceLoad) == balanceLoad:
		d.failf(f["balance"], "a datagram does not say that its flow is new, so UDP is spread by hash alone; remove this")
	case cfg.Role == RoleClient && !f["check"].given():
		d.failf(entry, "a client can't tell whether a master listens for UDP; add a check on a TCP or HTTP port, as in %q", "check: {port: 53}")
	}
}

func (d *decoder) refuseAgentPort(at value, port uint16, cfg Config) {
	switch port {
	case GossipPort, EchoPort:
		d.failf(at, "members talk to each other on port %d; choose another", port)
	case cfg.MetricsAddress.Port():
		d.failf(at, "port %d is that of metricsAddress; change one of the two", port)
	}
}

// zeroAt returns zero for the default, so that spelling it out makes the same Config.
func zeroAt[T ~uint8 | ~uint16](fallback, given T) T {
	if given == fallback {
		return 0
	}
	return given
}

func (d *decoder) threshold(v value, fallback uint8) uint8 {
	return zeroAt(fallback, number(d, v, 1, maxThreshold, fallback))
}

func (d *decoder) check(f fields, targetPort uint16, cfg Config) Check {
	check := Check{
		Type:      choice(d, f["type"], CheckTCP, CheckHTTPS, CheckHTTP, CheckNone),
		Port:      d.port(f["port"], targetPort),
		Interval:  d.duration(f["interval"], defaultCheckInterval),
		Timeout:   d.duration(f["timeout"], defaultCheckTimeout),
		CAFile:    d.filePath(f["caFile"], ""),
		CertFile:  d.filePath(f["certFile"], ""),
		KeyFile:   d.filePath(f["keyFile"], ""),
		TokenFile: d.filePath(f["tokenFile"], ""),
		Rise:      d.threshold(f["rise"], defaultRise),
		Fall:      d.threshold(f["fall"], defaultFall),
	}
	var unused []string
	switch check.Type {
	case CheckHTTPS:
		check.Path = d.requestPath(f["path"], defaultCheckPath)
	case CheckHTTP:
		check.Path = d.requestPath(f["path"], defaultCheckPath)
		unused = []string{"caFile", "certFile", "keyFile"}
	case CheckTCP, CheckNone:
		unused = []string{"path", "caFile", "certFile", "keyFile", "tokenFile"}
	}
	for _, key := range unused {
		if f[key].given() {
			d.failf(f[key], "a check of type %s has no use for it; set type: https, or remove it", check.Type)
		}
	}
	if (check.CertFile == "") != (check.KeyFile == "") {
		d.failf(f["certFile"].or(f["keyFile"]), "a client certificate needs both certFile and keyFile; add the other")
	}
	if cfg.Role == RoleClient && check.TokenFile != "" && check.CAFile == "" {
		d.failf(f["tokenFile"], "a client would send the token to machines that it has not verified; use type: https with a caFile")
	}
	return check
}
