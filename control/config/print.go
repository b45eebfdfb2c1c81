package config

import (
	"bytes"
	"encoding/json"

	"go.yaml.in/yaml/v3"

	"github.com/xdplb/xdplb/loader/table"
)

// The printed types have the shape of the file, so that what is printed loads again.
type (
	printedConfig struct {
		KeyFile        string       `json:"keyFile"             yaml:"keyFile"`
		KeyFrom        KeyFrom      `json:"keyFrom,omitempty"   yaml:"keyFrom,omitempty"`
		Interface      string       `json:"interface,omitempty" yaml:"interface,omitempty"`
		Attach         Attach       `json:"attach"              yaml:"attach"`
		Priority       Priority     `json:"priority"            yaml:"priority"`
		Weight         Weight       `json:"weight,omitempty"    yaml:"weight,omitempty"`
		Role           Role         `json:"role"                yaml:"role"`
		Peers          []string     `json:"peers"               yaml:"peers"`
		ProbeInterval  string       `json:"probeInterval"       yaml:"probeInterval"`
		GoneAfter      string       `json:"goneAfter"           yaml:"goneAfter"`
		MetricsAddress string       `json:"metricsAddress"      yaml:"metricsAddress"`
		BGP            *printedBGP  `json:"bgp,omitempty"       yaml:"bgp,omitempty"`
		VIPs           []printedVIP `json:"vips"                yaml:"vips"`
	}
	printedVIP struct {
		Address     string           `json:"address"             yaml:"address"`
		Interface   string           `json:"interface,omitempty" yaml:"interface,omitempty"`
		Forwarding  Forwarding       `json:"forwarding"          yaml:"forwarding"`
		Announce    bool             `json:"announce"            yaml:"announce"`
		AnnounceBy  AnnounceBy       `json:"announceBy,omitempty" yaml:"announceBy,omitempty"`
		RouteTable  RouteTable       `json:"routeTable,omitempty" yaml:"routeTable,omitempty"`
		Notify      *printedNotify   `json:"notify,omitempty" yaml:"notify,omitempty"`
		OnConflict  OnConflict       `json:"onConflict"          yaml:"onConflict"`
		OtherPorts  OtherPorts       `json:"otherPorts,omitempty" yaml:"otherPorts,omitempty"`
		PreferLocal bool             `json:"preferLocal,omitempty" yaml:"preferLocal,omitempty"`
		Services    []printedService `json:"services"            yaml:"services"`
	}
	printedNotify struct {
		Command   []string `json:"command,omitempty"   yaml:"command,omitempty"`
		URL       string   `json:"url,omitempty"       yaml:"url,omitempty"`
		CAFile    string   `json:"caFile,omitempty"    yaml:"caFile,omitempty"`
		TokenFile string   `json:"tokenFile,omitempty" yaml:"tokenFile,omitempty"`
		Timeout   string   `json:"timeout"             yaml:"timeout"`
		Interval  string   `json:"interval,omitempty"  yaml:"interval,omitempty"`
	}
	printedService struct {
		Name       string       `json:"name"       yaml:"name"`
		Port       uint16       `json:"port"       yaml:"port"`
		Protocol   string       `json:"protocol,omitempty" yaml:"protocol,omitempty"`
		TargetPort uint16       `json:"targetPort" yaml:"targetPort"`
		Balance    string       `json:"balance,omitempty" yaml:"balance,omitempty"`
		Check      printedCheck `json:"check"      yaml:"check"`
		Backends   []string     `json:"backends,omitempty" yaml:"backends,omitempty"`
	}
	printedCheck struct {
		Type     CheckType `json:"type"                yaml:"type,omitempty"`
		Path     string    `json:"path,omitempty"      yaml:"path,omitempty"`
		Port     uint16    `json:"port"                yaml:"port"`
		Interval string    `json:"interval"            yaml:"interval"`
		Timeout  string    `json:"timeout"             yaml:"timeout"`
		// These two are left out at their defaults, so that versions without them can load the file.
		Rise      uint8  `json:"rise,omitempty"      yaml:"rise,omitempty"`
		Fall      uint8  `json:"fall,omitempty"      yaml:"fall,omitempty"`
		CAFile    string `json:"caFile,omitempty"    yaml:"caFile,omitempty"`
		CertFile  string `json:"certFile,omitempty"  yaml:"certFile,omitempty"`
		KeyFile   string `json:"keyFile,omitempty"   yaml:"keyFile,omitempty"`
		TokenFile string `json:"tokenFile,omitempty" yaml:"tokenFile,omitempty"`
	}
)

// YAML returns a config file, with the defaults spelled out, that has the same effect as c.
func (c Config) YAML() ([]byte, error) { return c.printed().yaml() }

// File is YAML, less the defaults that would end one of the Warnings if they were spelled out. It loads as c.
func (c Config) File() ([]byte, error) {
	printed := c.printed()
	for i, vip := range c.VIPs {
		for j, service := range vip.Services {
			if service.Check.Overlooked {
				printed.VIPs[i].Services[j].Check.Type = ""
			}
		}
	}
	return printed.yaml()
}

func (p printedConfig) yaml() ([]byte, error) {
	var file bytes.Buffer
	encoder := yaml.NewEncoder(&file)
	encoder.SetIndent(2)
	if err := encoder.Encode(p); err != nil {
		return nil, err
	}
	err := encoder.Close()
	return file.Bytes(), err
}

// MarshalJSON returns the same file as YAML does, in JSON.
func (c Config) MarshalJSON() ([]byte, error) {
	return json.Marshal(c.printed())
}

func (c Config) printed() printedConfig {
	printed := printedConfig{
		KeyFile:        c.KeyFile,
		KeyFrom:        c.KeyFrom,
		Interface:      c.Interface,
		Attach:         c.Attach,
		Priority:       c.Priority,
		Weight:         c.Weight,
		Role:           c.Role,
		Peers:          []string{},
		ProbeInterval:  c.ProbeInterval.String(),
		GoneAfter:      c.GoneAfter.String(),
		MetricsAddress: c.MetricsAddress.String(),
		BGP:            c.BGP.printed(),
	}
	for _, peer := range c.Peers {
		printed.Peers = append(printed.Peers, peer.String())
	}
	for _, vip := range c.VIPs {
		if vip.Interface == c.Interface {
			vip.Interface = "" // left to follow the top level, and so --interface
		}
		printed.VIPs = append(printed.VIPs, vip.printed())
	}
	return printed
}

func (v VIP) printed() printedVIP {
	printed := printedVIP{
		Address:     v.Address.String(),
		Interface:   v.Interface,
		Forwarding:  v.Forwarding,
		Announce:    v.Announce,
		RouteTable:  v.RouteTable,
		Notify:      v.Notify.printed(),
		OnConflict:  v.OnConflict,
		PreferLocal: v.PreferLocal,
	}
	// The defaults are left out, so that versions without these keys can load the file.
	if v.AnnounceBy != AnnounceByARP {
		printed.AnnounceBy = v.AnnounceBy
	}
	if v.OtherPorts != OtherPortsHolder {
		printed.OtherPorts = v.OtherPorts
	}
	for _, s := range v.Services {
		service := printedService{Name: s.Name, Port: s.Port, TargetPort: s.TargetPort, Check: s.Check.printed()}
		if s.Protocol != table.TCP {
			service.Protocol = s.Protocol.String()
		}
		if s.ByLoad {
			service.Balance = balanceLoad
		}
		for _, backend := range s.Backends {
			service.Backends = append(service.Backends, backend.String())
		}
		printed.Services = append(printed.Services, service)
	}
	return printed
}

func (n Notify) printed() *printedNotify {
	if !n.IsSet() {
		return nil
	}
	printed := &printedNotify{Command: n.Command, URL: n.URL, CAFile: n.CAFile, TokenFile: n.TokenFile, Timeout: n.Timeout.String()}
	if n.Interval != 0 {
		printed.Interval = n.Interval.String()
	}
	return printed
}

func (c Check) printed() printedCheck {
	return printedCheck{
		Type:      c.Type,
		Path:      c.Path,
		Port:      c.Port,
		Interval:  c.Interval.String(),
		Timeout:   c.Timeout.String(),
		Rise:      c.Rise,
		Fall:      c.Fall,
		CAFile:    c.CAFile,
		CertFile:  c.CertFile,
		KeyFile:   c.KeyFile,
		TokenFile: c.TokenFile,
	}
}
