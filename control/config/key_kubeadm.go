package config

import (
	"bytes"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

// KubeadmSecretFile signs service accounts' tokens. kubeadm puts it on every master before it starts kubelet, even
// where the CA's key is kept elsewhere, and neither renews nor upgrades it.
const KubeadmSecretFile = "/etc/kubernetes/pki/sa.key"

// kubeadmPurpose is part of the wire format: masters that disagree on it derive different keys.
const kubeadmPurpose = "xdplb secret from kubeadm v1"

// DeriveKey returns a secret like GenerateKey's, which is the same for every copy of the PEM private key at path and
// does not give that away.
func DeriveKey(path string) (string, error) {
	content, err := readFile(path, maxKeyFileSize)
	if err != nil {
		return "", fmt.Errorf("kubeadm's secret %w", err)
	}
	for block, rest := pem.Decode(secretIn(content)); block != nil; block, rest = pem.Decode(rest) {
		if strings.HasSuffix(block.Type, "PRIVATE KEY") && len(block.Bytes) >= minSecretSize {
			secret, err := hkdf.Key(sha256.New, block.Bytes, nil, kubeadmPurpose, KeySize)
			return base64.StdEncoding.EncodeToString(secret), err
		}
	}
	return "", fmt.Errorf("kubeadm's secret %s holds no whole PEM private key; copy it from another master", showPath(path))
}

// DerivesKey reports whether the node makes its own key file, from KubeadmSecretFile.
func (c Config) DerivesKey() bool { return c.Role == RoleMember && c.KeyFrom == KeyFromKubeadm }

// ProvideKeys is ReadKeys for the config's key file, which it first derives if that is missing and keyFrom is set.
//
// The key is stored, and not derived at each start, because kubeadm's secret is rotated one master at a time. Members
// that followed it would not hear each other meanwhile.
func (c Config) ProvideKeys() ([][]byte, error) {
	keys, err := ReadKeys(c.KeyFile)
	if !c.DerivesKey() || !errors.Is(err, fs.ErrNotExist) {
		return keys, err
	}
	secret, err := DeriveKey(KubeadmSecretFile)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; `kubeadm init` or `kubeadm join --control-plane` writes it, and if it is there already, "+
			"run `xdplb install` again", err)
	}
	if err != nil {
		return nil, err
	}
	if err := WriteKey(c.KeyFile, secret); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("store the derived key: %w; run `xdplb install` again", err)
	}
	return ReadKeys(c.KeyFile)
}

// KeyDrift returns an error if a master that joined now would derive another key than the first of keys.
func (c Config) KeyDrift(keys [][]byte) error {
	if !c.DerivesKey() || len(keys) == 0 {
		return nil
	}
	// Without the secret, as after `kubeadm reset`, there is nothing to drift from.
	if secret, err := DeriveKey(KubeadmSecretFile); err == nil && !IsKeyOf(secret, keys[0]) {
		return fmt.Errorf("the key is not the one that %s now gives, so a new master would get another: "+
			"rotate to that of `xdplb keygen --key-from kubeadm`, or take `keyFrom` out of the config", KubeadmSecretFile)
	}
	return nil
}

// IsKeyOf reports whether ReadKeys makes key of a file with that secret.
func IsKeyOf(secret string, key []byte) bool {
	derived, err := cipherKey([]byte(secret))
	return err == nil && bytes.Equal(derived, key)
}
