package config

import (
	"bytes"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	// KeySize is the length of a derived cipher key, in bytes.
	KeySize = 32
	// AlsoSuffix follows the key file's path to name the optional file with a second accepted key.
	AlsoSuffix = ".also"

	minSecretSize  = 16
	maxKeyFileSize = 64 << 10

	// keyPurpose is part of the wire format: nodes that disagree on it cannot hear each other.
	keyPurpose = "xdplb gossip key v1"
)

// ReadKeys derives cipher keys of KeySize bytes from the key file and, if it exists and holds another secret, from
// its AlsoSuffix sibling. The first key is the one to encrypt with, and all are to be accepted.
func ReadKeys(path string) ([][]byte, error) {
	primary, err := readKey(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; copy the key from another member, or for the first one run: xdplb keygen --output %s",
			err, showPath(path))
	}
	if err != nil {
		return nil, err
	}
	also, err := readKey(path + AlsoSuffix)
	if errors.Is(err, fs.ErrNotExist) || bytes.Equal(also, primary) {
		return [][]byte{primary}, nil
	}
	if err != nil {
		return nil, err
	}
	return [][]byte{primary, also}, nil
}

func readKey(path string) ([]byte, error) {
	content, err := readFile(path, maxKeyFileSize)
	if err != nil {
		return nil, fmt.Errorf("key file %w", err)
	}
	secret := secretIn(content)
	if len(secret) < minSecretSize {
		return nil, fmt.Errorf("key file %s holds %d bytes, and a key needs at least %d; make one with: xdplb keygen",
			showPath(path), len(secret), minSecretSize)
	}
	return cipherKey(secret)
}

func cipherKey(secret []byte) ([]byte, error) {
	return hkdf.Key(sha256.New, secret, nil, keyPurpose, KeySize)
}

// secretIn undoes what editors and shells add when they save a key, so that every copy of it means the same.
func secretIn(content []byte) []byte {
	// Random bytes can start like a byte order mark, and are then taken as they are.
	if text, err := toUTF8(content); err == nil && !bytes.ContainsFunc(text, func(r rune) bool { return r > '~' }) {
		content = text
	}
	return bytes.TrimRight(bytes.TrimPrefix(content, []byte(byteOrderMark)), "\r\n")
}

// GenerateKey returns a new secret of 256 random bits as one line of text, without the newline.
func GenerateKey() string {
	secret := make([]byte, KeySize)
	rand.Read(secret)
	return base64.StdEncoding.EncodeToString(secret)
}

// WriteKey stores secret in a new file that only its owner can read, making the directory if need be. The file
// appears whole or not at all. If path exists it is left alone, and the error matches fs.ErrExist.
func WriteKey(path, secret string) error {
	err := writeNewFile(path, secret+"\n")
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s: %w, and a key is never replaced; choose another path", showPath(path), fs.ErrExist)
	}
	if err != nil {
		return fileError(path, err)
	}
	return nil
}

func writeNewFile(path, content string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil { // The config beside the key is for all to read.
		return err
	}
	draft, err := os.CreateTemp(dir, ".key-*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.WriteString(content)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return os.Link(draft.Name(), path) // unlike a rename, this fails if path exists
}
