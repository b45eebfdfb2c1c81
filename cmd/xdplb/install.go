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
		Short: "Write the key, the config and the static pod or systemd unit",
		Long: "Write the key, the config and the static pod or systemd unit. Run again, it keeps what is\n" +
			"installed and changes only what you ask for. It never replaces a key.",
		Example: "  xdplb install --vip 10.0.0.10                    # on the first master\n" +
			"  xdplb install --vip 10.0.0.10 --key-file ./key   # on the others, with the first one's key",
		Args: noFileArgument,
	}
	request := install.Request{Version: version.String()}
	source, dryRun, flags := bindConfig(cmd, proc), bindTarget(cmd, &request.Root), cmd.Flags()
	flags.Lookup("config").Usage = "config `file` to copy (default: the installed one)"
	flags.Lookup("key-file").Usage = "`file` with the key to copy (default: the installed one, or a new one)"
	flags.StringVar(&request.Image, "image", "",
		"`name` of the pod's image (default: the one chosen before, or "+manifests.LocalImage(request.Version)+")")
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
		if *dryRun {
			return writeDryRun(proc.stdout, plan.Changes)
		}
		if err := plan.Apply(reportTo(proc.stdout)); err != nil {
			return err
		}
		_, err = io.WriteString(proc.stdout, nextSteps(plan))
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
	case !request.Systemd || request.Binary != "":
		return nil
	}
	if request.Binary, err = os.Executable(); err != nil {
		return fmt.Errorf("%w; name this program with --binary", err)
	}
	if !strings.HasPrefix(request.Binary, "/usr/") && !strings.HasPrefix(request.Binary, "/opt/") {
		return errors.New("this xdplb is outside /usr and /opt, where a unit may not find it at boot; " +
			"copy it to /usr/local/bin and run that, or pass --binary")
	}
	return nil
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

func nextSteps(plan install.Plan) string {
	var text strings.Builder
	say := func(format string, args ...any) { fmt.Fprintf(&text, "\n"+format+"\n", args...) }
	action, isPod := plan.Agent().Action, plan.Image != ""

	if plan.NewKey {
		say("The key is new, which is right only on the first master. Copy %s to each\n"+
			"of the others, and there run the same command with --key-file and the copy.", plan.Config.KeyFile)
	}
	if action != install.Keep && strings.HasPrefix(plan.Image, manifests.LocalRepository+":") {
		say("The pod runs %s. Unless this node has it, import the file from `make image`:\n"+
			"  ctr --namespace k8s.io images import xdplb-image.tar\n"+
			"  ctr --namespace k8s.io images label %[1]s io.cri-containerd.pinned=pinned", plan.Image)
	}
	switch {
	case action == install.Keep:
		say("A running agent follows its config file by itself.")
	case !isPod:
		say("Next:\n  systemctl daemon-reload && systemctl enable xdplb && systemctl restart xdplb")
	case action == install.Create && plan.Config.Role == config.RoleMember:
		vip := plan.Config.VIPs[0]
		endpoint := netip.AddrPortFrom(vip.Address, vip.MainService().Port)
		if plan.NewKey {
			say("Next, for a new cluster:\n  kubeadm init --control-plane-endpoint %s --upload-certs", endpoint)
		} else {
			say("Next, unless this node is in the cluster already:\n  kubeadm join %s --control-plane ...", endpoint)
		}
	case action == install.Create:
		say("kubelet starts the new pod by itself. A node that needs it in order to join needs --systemd instead.")
	default:
		say("kubelet starts the new pod by itself.")
	}
	say("Check with: xdplb status")
	return text.String()
}
