// Package testenv runs a real kube-apiserver and etcd for tests, examples and benchmarks.
// It never uses the current kubeconfig.
package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

const (
	pollInterval = 20 * time.Millisecond
	startTimeout = 2 * time.Minute
	// stopTimeout is short, and ends in SIGKILL: kube-apiserver would wait a minute for open watches.
	stopTimeout = 2 * time.Second
)

// A Plane is a running control plane on loopback.
type Plane struct {
	// Env is the envtest environment underneath.
	Env *envtest.Environment

	dir    string
	reaper *exec.Cmd
	leash  io.Closer
}

// Start starts a Plane, which the caller must Stop. Each configure function may change the environment first.
func Start(ctx context.Context, configure ...func(*envtest.Environment)) (*Plane, error) {
	bin, err := Binaries(ctx, os.Stderr)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "leaselock-plane-")
	if err != nil {
		return nil, err
	}
	p := &Plane{dir: dir, Env: &envtest.Environment{
		UseExistingCluster:       ptr.To(false),
		ControlPlaneStartTimeout: startTimeout,
		ControlPlaneStopTimeout:  stopTimeout,
	}}
	p.Env.ControlPlane.Etcd = &envtest.Etcd{Path: filepath.Join(bin, "etcd"), DataDir: filepath.Join(dir, "etcd")}
	server := p.Env.ControlPlane.GetAPIServer()
	server.Path, server.CertDir = filepath.Join(bin, "kube-apiserver"), dir
	OnLoopback(server)
	for _, f := range configure {
		f(p.Env)
	}
	if err := p.startReaper(); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	if _, err := p.Env.Start(); err != nil {
		p.Stop()
		return nil, fmt.Errorf("start a control plane from %s: %w", bin, err)
	}
	return p, nil
}

// OnLoopback spares server the search for an address to advertise, which needs a default route.
func OnLoopback(server *envtest.APIServer) {
	server.Configure().Set("advertise-address", "127.0.0.1").Set("endpoint-reconciler-type", "none")
}

// startReaper leaves a shell behind that kills the servers if this process dies without calling Stop. They
// have process groups of their own, so they would outlive a panic or a test's time-out.
func (p *Plane) startReaper() error {
	p.reaper = exec.CommandContext(context.Background(), "sh", "-c",
		`trap '' INT TERM HUP; read -r _; pkill -KILL -f -- "$PLANE_ARGS"; rm -rf "$PLANE_DIR"`)
	p.reaper.Env = append(os.Environ(), "PLANE_DIR="+p.dir, "PLANE_ARGS=-dir="+regexp.QuoteMeta(p.dir)+"[/ ]")
	var err error
	if p.leash, err = p.reaper.StdinPipe(); err != nil {
		return err
	}
	return p.reaper.Start()
}

// Config returns an administrator's config, which the caller may change.
func (p *Plane) Config() *rest.Config { return rest.CopyConfig(p.Env.Config) }

// Stop stops the servers and removes their data.
func (p *Plane) Stop() {
	_ = p.Env.Stop() // It fails if it had to kill a server, which is fine.
	_ = p.leash.Close()
	_ = p.reaper.Wait()
}

// Kubeconfig returns the path of an administrator's kubeconfig file, which Stop removes.
func (p *Plane) Kubeconfig() (string, error) {
	path := filepath.Join(p.dir, "kubeconfig")
	return path, os.WriteFile(path, p.Env.KubeConfig, 0o600)
}
