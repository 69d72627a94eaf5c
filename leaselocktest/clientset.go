package leaselocktest

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/testhook"
)

// clientset is a Client's way to a Cluster. It has only the methods that the library calls.
type clientset struct {
	coordinationv1client.LeaseInterface
	cluster   *Cluster
	namespace string
	immune    bool // to Fail
}

func (s clientset) Leases(namespace string) coordinationv1client.LeaseInterface {
	s.namespace = namespace
	return s
}

// Track implements testhook.Tracker.
func (s clientset) Track(key types.NamespacedName, t testhook.Tenure) (released func()) {
	c, h := s.cluster, &tracked{key: key, Tenure: t}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holds[h] = true
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.holds, h)
	}
}

func (s clientset) failure() error {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	return s.failureLocked()
}

func (s clientset) failureLocked() error {
	if n := len(s.cluster.failures); n > 0 && !s.immune {
		return store.Final(*s.cluster.failures[n-1])
	}
	return nil
}

func (s clientset) key(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: s.namespace, Name: name}
}

func (s clientset) Get(_ context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	if err := s.failure(); err != nil {
		return nil, err
	}
	return s.cluster.store.Get(s.key(name), 0)
}

func (s clientset) Create(
	_ context.Context, lease *coordinationv1.Lease, opts metav1.CreateOptions,
) (*coordinationv1.Lease, error) {
	if err := s.failure(); err != nil {
		return nil, err
	}
	return s.cluster.store.Create(lease, memstore.Options{Manager: opts.FieldManager, DryRun: len(opts.DryRun) > 0})
}

func (s clientset) Patch(
	_ context.Context, name string, _ types.PatchType, body []byte, opts metav1.PatchOptions, _ ...string,
) (*coordinationv1.Lease, error) {
	if err := s.failure(); err != nil {
		return nil, err
	}
	return s.cluster.store.Patch(s.key(name), body, memstore.Options{
		Manager: opts.FieldManager, DryRun: len(opts.DryRun) > 0,
	})
}

func (s clientset) Delete(_ context.Context, name string, opts metav1.DeleteOptions) error {
	if err := s.failure(); err != nil {
		return err
	}
	return s.cluster.store.Delete(s.key(name), opts.Preconditions)
}

func (s clientset) List(_ context.Context, opts metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	if err := s.failure(); err != nil {
		return nil, err
	}
	selector, err := labels.Parse(opts.LabelSelector)
	if err != nil {
		return nil, err
	}
	return &coordinationv1.LeaseList{Items: s.cluster.store.List(s.namespace, selector)}, nil
}

func (s clientset) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	c := s.cluster
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := s.failureLocked(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	events, err := c.store.Watch(ctx, s.namespace, opts)
	if err != nil {
		cancel()
		return nil, err
	}
	w := &watcher{cluster: c, events: events, cancel: cancel}
	c.watches[w] = true
	return w, nil
}

type watcher struct {
	cluster *Cluster
	events  <-chan watch.Event
	cancel  context.CancelFunc
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.events }

func (w *watcher) Stop() {
	w.cancel()
	w.cluster.mu.Lock()
	defer w.cluster.mu.Unlock()
	delete(w.cluster.watches, w)
}
