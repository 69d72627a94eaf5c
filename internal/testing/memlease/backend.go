package memlease

import (
	"context"
	"errors"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

// backend is a store.Backend with no Kubernetes client behind it, which would take longer to link than the tests
// take to run. It does not list or watch, so its waiters poll.
type backend struct{ leases *memstore.Store }

func options(w *record.Write, dryRun []string) memstore.Options {
	return memstore.Options{Manager: w.Manager, DryRun: len(dryRun) > 0}
}

func (b backend) Get(_ context.Context, key types.NamespacedName) (*coordinationv1.Lease, error) {
	return b.leases.Get(key, 0)
}

func (b backend) Create(_ context.Context, w *record.Write, dryRun []string) (*coordinationv1.Lease, error) {
	return b.leases.Create(w.Create.DeepCopy(), options(w, dryRun))
}

func (b backend) Patch(
	_ context.Context, key types.NamespacedName, w *record.Write, dryRun []string,
) (*coordinationv1.Lease, error) {
	return b.leases.Patch(key, w.Patch.JSON(), options(w, dryRun))
}

func (b backend) Delete(_ context.Context, key types.NamespacedName, pre *metav1.Preconditions) error {
	return b.leases.Delete(key, pre)
}

func (backend) List(context.Context, string, metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	return nil, store.Final(errors.ErrUnsupported)
}

func (backend) Watch(context.Context, string, metav1.ListOptions) (watch.Interface, error) {
	return nil, store.ErrCannotWatch
}
