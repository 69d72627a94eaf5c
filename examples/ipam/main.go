// Command ipam has several processes allocate addresses from one pool under a lock, kills one of them while
// it holds the lock, and counts the duplicates. The part to copy is allocator.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

type flags struct {
	kubeconfig string
	noLock     bool
	worker     string
	namespace  string
}

func main() {
	var f flags
	set := flag.NewFlagSet("ipam", flag.ExitOnError)
	set.StringVar(&f.kubeconfig, "kubeconfig", "",
		"use this `file`'s cluster, in a temporary namespace, and start no control plane")
	set.BoolVar(&f.noLock, "no-lock", false, "allocate without the lock, to see duplicates")
	set.StringVar(&f.worker, "worker", "", "internal: run as the worker with this `name`")
	set.StringVar(&f.namespace, "namespace", "", "internal: the worker's namespace")
	_ = set.Parse(os.Args[1:]) // It exits on error.

	log.SetLogger(logr.Discard()) // Without one, envtest complains if it first logs after a slow install.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP,
		syscall.SIGPIPE)
	run := runDemo
	if f.worker != "" {
		run = runWorker
	}
	err := run(ctx, f)
	interrupted := ctx.Err() != nil
	stop()
	switch {
	case interrupted:
		os.Exit(130)
	case err != nil:
		fmt.Fprintln(os.Stderr, "ipam:", err)
		os.Exit(1)
	}
}

func runDemo(ctx context.Context, f flags) (err error) {
	if f.kubeconfig == "" {
		fmt.Println("Starting kube-apiserver and etcd...")
		plane, err := testenv.Start(ctx)
		if err != nil {
			return err
		}
		defer plane.Stop()
		if f.kubeconfig, err = plane.Kubeconfig(); err != nil {
			return err
		}
	}
	cfg, err := loadConfig(f.kubeconfig)
	if err != nil {
		return err
	}
	clientset, err := kubernetes.NewForConfig(cfg)
	if err != nil {
		return err
	}

	// An interrupt must not cut this short, or the namespace could be made and never removed.
	setup, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	ns, err := clientset.CoreV1().Namespaces().Create(setup,
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "leaselock-ipam-"}}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	f.namespace = ns.Name
	defer func() { err = errors.Join(err, cleanUp(context.WithoutCancel(ctx), clientset, ns.Name)) }()

	fmt.Printf("%d processes with %d goroutines each allocate from %v.\n", len(workers), goroutines, pool)
	if err := runFleet(ctx, f); err != nil {
		return err
	}
	return summarize(ctx, allocator{records: clientset.CoreV1().ConfigMaps(ns.Name)}, f.noLock)
}

// loadConfig reads the named file alone, and never falls back to the user's own kubeconfig.
func loadConfig(path string) (*rest.Config, error) {
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	if err != nil {
		return nil, err
	}
	cfg, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	cfg.QPS, cfg.Burst = 100, 100
	return cfg, nil
}

func summarize(ctx context.Context, a allocator, noLock bool) error {
	taken, err := a.taken(ctx)
	if err != nil {
		return err
	}
	records := 0
	for _, n := range taken {
		records += n
	}
	duplicates := records - len(taken)
	fmt.Printf("The server has %d records of %d addresses: %d duplicates.\n", records, len(taken), duplicates)
	if duplicates > 0 && !noLock {
		return errors.New("the lock let two holders in")
	}
	return nil
}

// cleanUp empties the namespace too, since a bare control plane has no controller to do that.
func cleanUp(ctx context.Context, clientset kubernetes.Interface, ns string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return errors.Join(
		clientset.CoreV1().ConfigMaps(ns).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{
			LabelSelector: addressLabel,
		}),
		clientset.CoordinationV1().Leases(ns).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}),
		clientset.CoreV1().Namespaces().Delete(ctx, ns, metav1.DeleteOptions{}),
	)
}
