package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/config"
)

func newKeygenCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "keygen",
		Short: "Make the key that members share",
		Long: "Make the key that members share. Make it once, and copy it to every member.\n" +
			"With --key-from it is not random, but the one that `xdplb install --key-from` would derive now.",
		Example: "  xdplb keygen --output " + config.DefaultKeyFile + "\n" +
			"  xdplb keygen --key-from kubeadm --output " + config.DefaultKeyFile + config.AlsoSuffix,
		Args: cobra.NoArgs,
	}
	path := cmd.Flags().String("output", "", "write the key to this new `file`, for its owner only, and do not print it")
	from := cmd.Flags().String("key-from", "", "`source` to derive the key from: kubeadm")
	completeWith(cmd, "key-from", config.KeyFromKubeadm)
	cmd.RunE = func(*cobra.Command, []string) error {
		secret, err := makeKey(config.KeyFrom(*from))
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("output") {
			_, err := fmt.Fprintln(proc.stdout, secret)
			return err
		}
		if *path == "" { // an unset shell variable must not put the key in a log
			return errors.New("--output is empty; name a file, or leave the flag out to print the key")
		}
		return config.WriteKey(*path, secret)
	}
	return cmd
}

func makeKey(from config.KeyFrom) (string, error) {
	switch from {
	case "":
		return config.GenerateKey(), nil
	case config.KeyFromKubeadm:
		return config.DeriveKey(config.KubeadmSecretFile)
	default:
		return "", fmt.Errorf("--key-from %q is no source of a key; use %s", from, config.KeyFromKubeadm)
	}
}
