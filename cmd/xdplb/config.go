package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/config"
)

// bindConfig gives cmd the flags that every command with a config shares. Load the result once they are parsed.
func bindConfig(cmd *cobra.Command, proc process) *config.Source {
	source := &config.Source{Getenv: proc.getenv}
	flags, given := cmd.Flags(), &source.Flags
	flags.StringVar(&source.Path, "config", "", "config `file` (default "+config.DefaultPath+")")
	flags.StringArrayVar(&given.VIPs, "vip", nil, "virtual `address`, in place of the file's list; repeat for more")
	flags.StringVar(&given.KeyFile, "key-file", "", "`file` with the shared key (default "+config.DefaultKeyFile+")")
	flags.StringVar(&given.KeyFrom, "key-from", "", "`source` to derive a missing key from: kubeadm, which gives every master the same")
	flags.StringVar(&given.Interface, "interface", "", "`name` of the interface (default: the one whose subnet holds the VIP)")
	flags.StringVar(&given.Priority, "priority", "",
		fmt.Sprintf("`number` up to 255; the highest holds the VIP, 0 never does (default %d)", config.DefaultPriority))
	flags.StringVar(&given.Weight, "weight", "",
		fmt.Sprintf("`number` from 1 to %d; sets this node's share of new connections (default %d)", config.MaxWeight, config.DefaultWeight))
	flags.StringVar(&given.Attach, "attach", "", "`mode`: auto, native, generic or tc (default auto)")
	flags.StringVar(&given.Role, "role", "", "`role`: member, or client to steer only this node's own connections (default member)")
	flags.StringArrayVar(&given.Peers, "peers", nil, "addresses or DNS names of the masters, as a `list` with commas")
	flags.StringVar(&given.BGPLocalAS, "bgp-local-as", "", "this node's AS `number`, for announceBy: bgp")
	flags.StringVar(&given.MetricsAddress, "metrics-address", "",
		fmt.Sprintf("`address` and port for metrics and probes (default 127.0.0.1:%d)", config.DefaultMetricsPort))
	completeWith(cmd, "key-from", config.KeyFromKubeadm)
	completeWith(cmd, "attach", config.AttachAuto, config.AttachNative, config.AttachGeneric, config.AttachTC)
	completeWith(cmd, "role", config.RoleMember, config.RoleClient)
	return source
}

func newConfigCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "config",
		Short: "Check or show the configuration",
		Long: "Check or show the configuration, with no need for privileges, a key or a network.\n" +
			"Flags beat XDPLB_* variables (XDPLB_KEY_FILE for --key-file), which beat the file.",
		Example: "  xdplb config check --config config.yaml",
		// Without these two, a misspelt "check" would print help and succeed.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newConfigCheckCommand(proc), newConfigPrintCommand(proc))
	return cmd
}

func newConfigCheckCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "check",
		Short:   "Validate the configuration",
		Long:    "Validate the configuration, and warn of what is probably not meant. Warnings leave the exit code at 0.",
		Example: "  xdplb config check --config config.yaml",
		Args:    noFileArgument,
	}
	source, format := bindConfig(cmd, proc), bindOutput(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		cfg, err := source.Load()
		if err != nil {
			return err
		}
		return render(proc.stdout, *format, summarizeConfig(cfg), writeConfigSummary)
	}
	return cmd
}

func newConfigPrintCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "print",
		Short:   "Show the configuration with its defaults filled in",
		Example: "  xdplb config print --vip 10.0.0.10 > config.yaml\n  xdplb config print -o json",
		Args:    noFileArgument,
	}
	source, format := bindConfig(cmd, proc), bindOutput(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		cfg, err := source.Load()
		if err != nil {
			return err
		}
		if *format == outputText {
			writeWarnings(proc.stderr, cfg.Warnings()) // The printed file spells out the defaults that they are about.
		}
		return render(proc.stdout, *format, cfg, writeConfigYAML)
	}
	return cmd
}

func noFileArgument(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("unexpected argument %q; name a file with --config", args[0])
	}
	return nil
}

type configSummary struct {
	VIPs        int    `json:"vips"`
	Services    int    `json:"services"`
	Fingerprint string `json:"fingerprint"`
	// ReleasedFingerprint is what a member of the first release shows for the same file, where that differs.
	ReleasedFingerprint string `json:"releasedFingerprint,omitempty"`
	// Warnings are about what is valid, and probably not meant.
	Warnings []string `json:"warnings,omitempty"`
}

func summarizeConfig(cfg config.Config) configSummary {
	summary := configSummary{VIPs: len(cfg.VIPs), Fingerprint: cfg.Fingerprint(), Warnings: cfg.Warnings()}
	if released := cfg.ReleasedFingerprint(); released != summary.Fingerprint {
		summary.ReleasedFingerprint = released
	}
	for _, vip := range cfg.VIPs {
		summary.Services += len(vip.Services)
	}
	return summary
}

func writeConfigSummary(w io.Writer, s configSummary) error {
	_, err := fmt.Fprintf(w, "The config is valid. VIPs: %d, services: %d, fingerprint: %s\n", s.VIPs, s.Services, s.Fingerprint)
	writeWarnings(w, s.Warnings)
	return err
}

func writeWarnings(w io.Writer, warnings []string) {
	for _, warning := range warnings {
		fmt.Fprintln(w, "Warning:", warning)
	}
}

func writeConfigYAML(w io.Writer, cfg config.Config) error {
	file, err := cfg.YAML()
	if err != nil {
		return err
	}
	_, err = w.Write(file)
	return err
}
