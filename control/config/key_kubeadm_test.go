package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The block holds "the bytes of a private key".
const privateKey = "-----BEGIN RSA PRIVATE KEY-----\ndGhlIGJ5dGVzIG9mIGEgcHJpdmF0ZSBrZXk=\n-----END RSA PRIVATE KEY-----\n"

func deriveFrom(t *testing.T, content string) (string, error) {
	path := filepath.Join(t.TempDir(), "sa.key")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return DeriveKey(path)
}

func TestEveryCopyOfKubeadmsSecretGivesOneKey(t *testing.T) {
	// From `openssl kdf`. Masters of all versions must arrive at this.
	const want = "Xj4S0IwJM9Nw4Vda3CIFhUn51OK5b9kGrKI8DTymEto="
	for name, content := range map[string]string{
		"as written":         privateKey,
		"CRLF and a mark":    byteOrderMark + strings.ReplaceAll(privateKey, "\n", "\r\n"),
		"no final newline":   strings.TrimSpace(privateKey),
		"after other blocks": strings.ReplaceAll(strings.Replace(privateKey, "dGhl", "AAAA", 1), "RSA PRIVATE KEY", "EC PARAMETERS") + privateKey,
	} {
		if got, err := deriveFrom(t, content); err != nil || got != want {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestNoKeyComesFromWhatIsNoSecret(t *testing.T) {
	for name, content := range map[string]string{
		"empty":          "",
		"half written":   privateKey[:50],
		"a public key":   strings.ReplaceAll(privateKey, "RSA PRIVATE", "PUBLIC"),
		"an empty block": "-----BEGIN PRIVATE KEY-----\n-----END PRIVATE KEY-----\n",
	} {
		if got, err := deriveFrom(t, content); err == nil || !strings.Contains(err.Error(), "no whole PEM private key") {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}
