//go:build unix && deep

package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestThroughKubectl(t *testing.T) {
	c := newCluster(t)
	binaries, err := testenv.Binaries(t.Context(), os.Stderr)
	c.must(err)
	kubectl, bin := filepath.Join(binaries, "kubectl"), t.TempDir()
	self, err := os.Executable()
	c.must(err)
	c.must(os.Symlink(self, filepath.Join(bin, "kubectl-leaselock")))
	cmd := c.command(kubectl, "leaselock", "run", "pool", "--reason", "nightly", "--", kubectl, "leaselock",
		"describe", "pool")
	cmd.Env = append(cmd.Env, "PATH="+bin)
	out, _ := cmd.CombinedOutput()
	c.check(cmd, string(out), 0, `Reason: +nightly`)

	c.must(os.Symlink(self, filepath.Join(bin, completer)))
	cmd = c.command(kubectl, "__complete", "leaselock", "describe", "p")
	cmd.Env = append(cmd.Env, "PATH="+bin)
	out, _ = cmd.Output()
	c.check(cmd, string(out), 0, `^pool\n`)
}

func TestALoginMayTakeLongerThanARequest(t *testing.T) {
	c := newCluster(t)
	credential := `{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{"token":"` +
		c.token() + `"}}`
	c.logInWith("sleep 15; echo '" + credential + "'")
	c.expect(0, "run pool -- echo done", "^done\n$")
}
