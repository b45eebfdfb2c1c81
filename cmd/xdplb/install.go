package main

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/install"
	"github.com/xdplb/xdplb/manifests"
)

func newInstallCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install the program, its image, the key, the config and the static pod or systemd unit",
		Long: `Put this program on the PATH and its image in containerd, and write the key, the config and the static pod
or systemd unit. Run again, it moves the pod to this program, and otherwise changes only what you ask for.
It never replaces the key of an installed agent. Under --root it writes only those three files.`,
		Example: "  xdplb install --vip 10.0.0.10 --key-from kubeadm   # on every master\n" +
			"  xdplb install --vip 10.0.0.10 --key-file ./key     # or with a key from `xdplb keygen`",
		Args: noFileArgument,
	}
	request := install.Request{Version: version.String(), SearchPath: proc.getenv("PATH")}
	source, dryRun, flags := bindConfig(cmd, proc), bindTarget(cmd, &request.Root), cmd.Flags()
	flags.Lookup("config").Usage = "config `file` to copy (default: the installed one)"
	flags.Lookup("key-file").Usage = "`file` with the key to copy (default: the installed one, or a new one)"
	flags.StringVar(&request.Image, "image", "",
		"`name` of the pod's image (default: the one chosen before, or "+manifests.LocalImage(request.Version)+", made of this program)")
	flags.BoolVar(&request.Systemd, "systemd", false, "write a systemd unit in place of the pod")
	flags.StringVar(&request.Binary, "binary", "", "`path` of the xdplb that the unit runs (default: this one)")
	flags.BoolVar(&request.Force, "force", false, "permit a config that lacks an installed VIP")

	cmd.RunE = func(*cobra.Command, []string) error {
		request.Source = *source
		if err := completeRequest(&request); err != nil {
			return err
		}
		plan, err := request.Plan()
		if err != nil {
			return err
		}
		defer writeWarnings(proc.stderr, plan.Warnings) // last, where they stay on the screen
		if *dryRun {
			return writeDryRun(proc.stdout, plan.Changes)
		}
		if err := plan.Apply(reportTo(proc.stdout)); err != nil {
			return err
		}
		_, err = io.WriteString(proc.stdout, nextSteps(plan, request.Root))
		return err
	}
	return cmd
}

// bindTarget gives cmd the flags that install and uninstall share.
func bindTarget(cmd *cobra.Command, root *install.Root) (dryRun *bool) {
	cmd.Flags().StringVar((*string)(root), "root", "/", "`directory` that stands for /, as when building a machine image")
	return cmd.Flags().Bool("dry-run", false, "list the changes and make none")
}

func completeRequest(request *install.Request) (err error) {
	switch {
	case request.Systemd && request.Image != "":
		return errors.New("a unit runs no image; leave out --image or --systemd")
	case !request.Systemd && request.Binary != "":
		return errors.New("--binary is for a unit; add --systemd, or leave it out")
	case request.Source.Flags.KeyFile != "" && request.Source.Flags.KeyFrom != "":
		return errors.New("the key is either copied or derived; leave out --key-file or --key-from")
	}
	request.SelfInstall = request.Root.Live()
	request.Program, err = os.Executable()
	return err
}

func reportTo(w io.Writer) func(install.Change) {
	return func(change install.Change) { fmt.Fprintln(w, change) }
}

func writeDryRun(w io.Writer, changes []install.Change) error {
	for _, change := range changes {
		fmt.Fprintln(w, change)
	}
	_, err := fmt.Fprintln(w, "\nThis was a dry run: nothing has changed.")
	return err
}

func nextSteps(plan install.Plan, root install.Root) string {
	var text strings.Builder
	say := func(format string, args ...any) { fmt.Fprintf(&text, "\n"+format+"\n", args...) }
	action, isPod := plan.Agent().Action, plan.Image != ""

	if plan.NewKey {
		say("The key is new, which is right only on the first master. Copy %s to each\n"+
			"of the others, and there run the same command with --key-file and the copy.", plan.Config.KeyFile)
	}
	if !root.Live() && action != install.Keep && strings.HasPrefix(plan.Image, manifests.LocalRepository+":") {
		say("The pod runs %s, which is not imported under --root. On the running\n"+
			"machine, `xdplb install` does that.", plan.Image)
	}
	if plan.AwaitsKubeadm {
		say("The agent derives its key once kubeadm has written %s.", config.KubeadmSecretFile)
	}
	switch {
	case action == install.Keep && !isPod && plan.ReplacesProgram():
		say("Next, to run the new program:\n  systemctl restart xdplb")
	case action == install.Keep:
		say("A running agent follows its config file by itself.")
	case !isPod:
		say("Next:\n  systemctl daemon-reload && systemctl enable xdplb && systemctl restart xdplb")
	case action == install.Create && plan.Config.Role == config.RoleMember:
		vip := plan.Config.VIPs[0]
		endpoint := netip.AddrPortFrom(vip.Address, vip.MainService().Port)
		if plan.NewKey || plan.AwaitsKubeadm {
			say("Next, for a new cluster:\n  kubeadm init --control-plane-endpoint %s --upload-certs", endpoint)
		}
		if !plan.NewKey {
			say("To join a cluster, unless this node is in it already:\n  kubeadm join %s --control-plane ...", endpoint)
		}
	case action == install.Create:
		say("kubelet starts the new pod by itself. A node that needs it in order to join needs --systemd instead.")
	default:
		say("kubelet starts the new pod by itself.")
	}
	say("Check with: xdplb status")
	return text.String()
}
