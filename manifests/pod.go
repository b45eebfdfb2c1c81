package manifests

import (
	_ "embed" // for the template
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/hook"
)

// PodPath is where kubelet finds the static pod.
const PodPath = "/etc/kubernetes/manifests/xdplb.yaml"

//go:embed pod.yaml.tmpl
var podText string

// Go's quoting is a subset of YAML's double-quoted style.
var quote = strconv.Quote

// Pod describes the static pod. Its manifest names files but holds none of their content,
// because whoever may list pods can read its mirror.
type Pod struct {
	Image string
	// ImageDigest, if set, makes kubelet replace the pod when another image gets the same name.
	ImageDigest string
	// Flags follow `xdplb run`.
	Flags []string
	// ConfigFile is the absolute path of the file that the agent reads, which need not exist.
	ConfigFile string
	// Config is what the agent makes of ConfigFile and Flags. It decides the mounts and the probes.
	Config config.Config
}

// Render returns the pod's manifest.
func (p Pod) Render() ([]byte, error) {
	if err := checkImage(p.Image); err != nil {
		return nil, err
	}
	directories, err := directoriesOf(p.files())
	if err != nil {
		return nil, err
	}
	var flags, volumes, paths, readOnly []string
	for _, flag := range p.Flags {
		flags = append(flags, quote(strings.ReplaceAll(flag, "$", "$$"))) // or kubelet would expand $(NAME)
	}
	for i, directory := range directories {
		volumes, paths = append(volumes, "files-"+strconv.Itoa(i)), append(paths, quote(directory))
		readOnly = append(readOnly, strconv.FormatBool(!p.Config.DerivesKey() || !within(p.Config.KeyFile, directory)))
	}
	var hostPID, rootVariable, digest []string // Without a value, their lines are left out.
	if p.ImageDigest != "" {
		digest = []string{quote(p.ImageDigest)}
	}
	if slices.ContainsFunc(p.Config.VIPs, needsHostFiles) {
		hostPID, rootVariable = []string{"true"}, []string{hook.RootVariable}
	}
	probes := probeAddress(p.Config.MetricsAddress)
	return fill(podText, map[string][]string{
		"{{image}}":         {quote(p.Image)},
		"{{digest}}":        digest,
		"{{readOnly}}":      readOnly,
		"{{hostPID}}":       hostPID,
		"{{rootVariable}}":  rootVariable,
		"{{probeVariable}}": {admin.ProbeVariable},
		"{{probeAddress}}":  {quote(probes.String())},
		"{{flag}}":          flags,
		"{{volume}}":        volumes,
		"{{directory}}":     paths,
		"{{host}}":          {quote(probes.Addr().String())},
		"{{port}}":          {strconv.Itoa(int(probes.Port()))},
	}), nil
}

// needsHostFiles reports whether the VIP's hook runs one of the host's programs, or trusts the host's authorities.
func needsHostFiles(vip config.VIP) bool {
	return len(vip.Notify.Command) > 0 || vip.Notify.UsesTLS() && vip.Notify.CAFile == ""
}

// files lists what the agent reads from the host's disk.
func (p Pod) files() []string {
	files := []string{p.ConfigFile}
	if p.Config.Role == config.RoleMember {
		files = append(files, p.Config.KeyFile)
		for _, neighbor := range p.Config.BGP.Neighbors {
			files = append(files, neighbor.PasswordFile)
		}
	}
	if p.Config.DerivesKey() {
		files = append(files, config.KubeadmSecretFile)
	}
	for _, vip := range p.Config.VIPs {
		files = append(files, vip.Notify.CAFile, vip.Notify.TokenFile)
		for _, s := range vip.Services {
			files = append(files, s.Check.CAFile, s.Check.CertFile, s.Check.KeyFile, s.Check.TokenFile)
		}
	}
	return files
}

// probeAddress relies on Go, whose listener on either wildcard takes IPv4. The host may have no ::1.
func probeAddress(listener netip.AddrPort) netip.AddrPort {
	if listener.Addr().IsUnspecified() {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), listener.Port())
	}
	return listener
}
