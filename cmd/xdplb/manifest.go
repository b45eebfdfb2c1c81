package main

import (
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/manifests"
)

func newManifestCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "manifest",
		Short: "Print the static pod",
		Long: "Print a static pod that runs the agent with the settings given here. It holds no secret:\n" +
			"the key, and the config file if there is one, must be on the node. `xdplb install` writes all three.",
		Example: "  xdplb manifest --vip 10.0.0.10 > /etc/kubernetes/manifests/xdplb.yaml",
		Args:    noFileArgument,
	}
	source := bindConfig(cmd, proc)
	image := cmd.Flags().String("image", manifests.LocalImage(version.String()), "`name` of the image")
	cmd.RunE = func(*cobra.Command, []string) error {
		cfg, err := source.Load()
		if err != nil {
			return err
		}
		file, err := filepath.Abs(source.File())
		if err != nil {
			return err
		}
		manifest, err := manifests.Pod{Image: *image, Flags: agentFlags(*source, file, cfg), ConfigFile: file, Config: cfg}.Render()
		if err != nil {
			return err
		}
		_, err = proc.stdout.Write(manifest)
		return err
	}
	return cmd
}

// agentFlags returns the flags that give an agent in a pod what source's flags and variables gave here.
func agentFlags(source config.Source, file string, cfg config.Config) []string {
	var vips, peers, flags []string
	for _, vip := range cfg.VIPs {
		vips = append(vips, vip.Address.String())
	}
	for _, peer := range cfg.Peers {
		peers = append(peers, peer.String())
	}
	typed := source.Flags
	for _, setting := range []struct{ name, typed, value string }{
		{"config", source.Path, file},
		{"vip", strings.Join(typed.VIPs, ""), strings.Join(vips, ",")},
		{"key-file", typed.KeyFile, cfg.KeyFile},
		{"key-from", typed.KeyFrom, string(cfg.KeyFrom)},
		{"metrics-address", typed.MetricsAddress, cfg.MetricsAddress.String()},
		{"interface", typed.Interface, cfg.Interface},
		{"priority", typed.Priority, strconv.Itoa(int(cfg.Priority))},
		{"weight", typed.Weight, strconv.Itoa(int(cfg.Weight.OrDefault()))},
		{"attach", typed.Attach, string(cfg.Attach)},
		{"role", typed.Role, string(cfg.Role)},
		{"peers", strings.Join(typed.Peers, ""), strings.Join(peers, ",")},
		{"bgp-local-as", typed.BGPLocalAS, strconv.FormatUint(uint64(cfg.BGP.LocalAS), 10)},
	} {
		variable := "XDPLB_" + strings.ToUpper(strings.ReplaceAll(setting.name, "-", "_"))
		if setting.typed != "" || source.Getenv(variable) != "" {
			flags = append(flags, "--"+setting.name+"="+setting.value)
		}
	}
	return flags
}
