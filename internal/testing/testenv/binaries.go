package testenv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/gofrs/flock"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

const (
	defaultVersion = "1.34.3"

	envAssets  = "KUBEBUILDER_ASSETS"
	envVersion = "LEASELOCK_K8S_VERSION"   // the kube-apiserver to install
	envIndex   = "LEASELOCK_ENVTEST_INDEX" // a mirror of envtest's release index

	// readyFile is written last, so an install that was cut short is made again.
	readyFile = "ready"
)

// Binaries returns a folder that holds kube-apiserver, etcd and kubectl: KUBEBUILDER_ASSETS if that is set, else one
// in the user's cache. It installs them there on first use, and tells progress so.
func Binaries(ctx context.Context, progress io.Writer) (string, error) {
	dir, err := findBinaries(ctx, progress)
	if err != nil {
		return "", fmt.Errorf("no kube-apiserver and etcd to run: %w\n"+
			"Set %s to a folder that holds both, or put micromamba on PATH, or allow envtest's download. "+
			"go test -short needs neither", err, envAssets)
	}
	return dir, nil
}

func findBinaries(ctx context.Context, progress io.Writer) (string, error) {
	if dir := os.Getenv(envAssets); dir != "" {
		return dir, checkBinaries(dir)
	}
	want, err := version.ParseSemantic(cmp.Or(os.Getenv(envVersion), defaultVersion))
	if err != nil {
		return "", fmt.Errorf("%s: %w", envVersion, err)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	root := filepath.Join(cache, "leaselock", "k8s-"+want.String())
	if err := os.MkdirAll(filepath.Dir(root), 0o750); err != nil {
		return "", err
	}

	// go test runs packages side by side. One installs, and the others wait here.
	lock := flock.New(root + ".lock")
	if _, err := lock.TryLockContext(ctx, pollInterval); err != nil {
		return "", err
	}
	defer lock.Close()

	bin, ready := filepath.Join(root, "bin"), filepath.Join(root, readyFile)
	if _, err := os.Stat(ready); err == nil && checkBinaries(bin, "kubectl") == nil {
		return bin, nil
	}
	if err := install(ctx, root, want, progress); err != nil {
		return "", err
	}
	return bin, os.WriteFile(ready, nil, 0o600)
}

func checkBinaries(dir string, more ...string) (err error) {
	for _, name := range append(more, "kube-apiserver", "etcd") {
		_, missing := exec.LookPath(filepath.Join(dir, name))
		err = errors.Join(err, missing)
	}
	return err
}

// install fills root/bin by the first means that works.
func install(ctx context.Context, root string, want *version.Version, progress io.Writer) error {
	try := func(means string, fetch func() error) error {
		fmt.Fprintf(progress, "Installing kube-apiserver and etcd into %s with %s (first use only)...\n", root, means)
		err := os.RemoveAll(root)
		if err == nil {
			err = fetch()
		}
		if err == nil {
			err = checkBinaries(filepath.Join(root, "bin"))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", means, err)
		}
		return nil
	}
	var mambaErr error
	if _, err := exec.LookPath("micromamba"); err == nil {
		mambaErr = try("micromamba", func() error { return mambaInstall(ctx, root, want) })
		if mambaErr == nil || ctx.Err() != nil {
			return mambaErr
		}
	}
	if err := try("envtest's download", func() error { return download(root, want) }); err != nil {
		return errors.Join(mambaErr, err)
	}
	return nil
}

func mambaInstall(ctx context.Context, root string, want *version.Version) error {
	out, err := exec.CommandContext(ctx, "micromamba", "create", "--yes", "--quiet", "--prefix", root,
		"--override-channels", "--channel", "conda-forge", "kubernetes-server="+want.String(), "kubernetes-client",
		"etcd").CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

// download takes the newest patch release of the wanted minor, since envtest does not publish them all.
func download(root string, want *version.Version) error {
	env := &envtest.Environment{
		UseExistingCluster:           ptr.To(false),
		DownloadBinaryAssets:         true,
		DownloadBinaryAssetsVersion:  fmt.Sprintf("%d.%d", want.Major(), want.Minor()),
		DownloadBinaryAssetsIndexURL: os.Getenv(envIndex),
		BinaryAssetsDirectory:        root,
		ControlPlaneStartTimeout:     startTimeout,
	}
	// envtest downloads only as a step of Start, which also shows that the binaries run.
	if _, err := env.Start(); err != nil {
		return err
	}
	if err := env.Stop(); err != nil {
		return err
	}
	return os.Rename(filepath.Dir(env.ControlPlane.APIServer.Path), filepath.Join(root, "bin"))
}
