package install

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/xdplb/xdplb/control/config"
)

const (
	apiserverPodPath = "/etc/kubernetes/manifests/kube-apiserver.yaml"
	previousSuffix   = ".previous"
)

// planDerivedKey derives the key if kubeadm's secret is there, and otherwise leaves that to the agent.
//
// The key of an installed agent stays, as the other members have it. One without an agent is a leftover, as from before
// `kubeadm reset`, and may be another cluster's. It is set aside.
func (r Request) planDerivedKey(plan *Plan, hasAgent bool) error {
	installed, err := r.Root.read(plan.Config.KeyFile)
	if err != nil {
		return err
	}
	secret, secretErr := config.DeriveKey(r.Root.join(config.KubeadmSecretFile))
	keys, keysErr := config.ReadKeys(installed.path)
	isDerived := secretErr == nil && keysErr == nil && config.IsKeyOf(secret, keys[0])

	if isDerived || installed.exists && hasAgent {
		plan.Changes = append(plan.Changes, Change{Action: Keep, Path: installed.path})
		if !isDerived {
			plan.warn("the key in use stays, but %s does not give it, so a new master would get another; "+
				"rotate to that of `xdplb keygen --key-from kubeadm`", config.KubeadmSecretFile)
		}
		return keysErr
	}

	switch missing := errors.Is(secretErr, fs.ErrNotExist); {
	case missing && exists(r.Root.join(apiserverPodPath)):
		return fmt.Errorf("%w, although this is a master; with another certificatesDir, use --key-file in place of --key-from", secretErr)
	case !missing && secretErr != nil:
		return secretErr
	}
	if installed.exists {
		previous, err := readFile(installed.path + previousSuffix)
		if err != nil {
			return err
		}
		plan.Changes = append(plan.Changes, previous.become(installed.content, secretMode))
		plan.warn("the key from before goes to %s; if the other members use that and not kubeadm's, move it back", show(previous.path))
	}
	switch {
	case secretErr == nil:
		plan.Changes = append(plan.Changes, installed.become([]byte(secret+"\n"), secretMode))
	case installed.exists:
		plan.Changes = append(plan.Changes, Change{Action: Remove, Path: installed.path})
	}
	plan.AwaitsKubeadm = secretErr != nil
	return nil
}
