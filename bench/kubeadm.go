package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/xdplb/xdplb/bench/report"
)

const kubeadmCuts = 3

// runKubeadm has the Kubernetes test measure xdplb and kube-vip, since only that can make a real cluster.
// `make bench` prepares the test and its files when it is given -kube-vip.
func runKubeadm(ctx context.Context, s *session) error {
	if s.kubeVIP == "" {
		s.lack("kube-vip", "name its binary with -kube-vip")
		return nil
	}
	binary, err := filepath.Abs(s.kubeVIP)
	if err != nil {
		return err
	}
	root, err := os.Getwd()
	if err != nil {
		return err
	}
	figures, err := os.CreateTemp("", "xdplb-figures")
	if err != nil {
		return err
	}
	defer os.Remove(figures.Name())
	defer figures.Close()

	test := exec.CommandContext(ctx, filepath.Join(root, "bin/kubernetes.test"), "-test.v", "-test.run=^TestBesideKubeVIP$",
		"-fetched", filepath.Join(root, ".cache/kubernetes"), "-release", filepath.Join(root, ".cache/release"),
		"-kube-vip", binary, "-figures", figures.Name(),
		"-cuts", fmt.Sprint(s.rounds(kubeadmCuts)), "-warm-up", s.window(idleWarmUp).String(), "-idle", s.window(idleWindow).String())
	test.Dir = "e2e/kubernetes"
	test.Env = append(os.Environ(), "XDPLB_TEST_PRIVILEGED=1")
	test.Stdout, test.Stderr = os.Stdout, os.Stderr
	if err := test.Run(); err != nil {
		return fmt.Errorf("run the test that `make bench` builds for -kube-vip: %w", err)
	}

	var measured report.Part
	if err := json.NewDecoder(figures).Decode(&measured); err != nil {
		return fmt.Errorf("read the test's figures: %w", err)
	}
	s.Peers, s.Figures = measured.Peers, measured.Figures
	return nil
}
