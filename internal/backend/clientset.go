// Package backend makes a store.Store of each kind of Kubernetes client. The packages that get and keep a Lease know
// none of those clients.
package backend

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

// ForClientset returns a Store over a client-go clientset or one of its fakes.
func ForClientset(c coordinationv1client.LeasesGetter) *store.Store {
	return store.New(clientset{plain: c, upkeep: c})
}

type clientset struct {
	plain  coordinationv1client.LeasesGetter
	upkeep coordinationv1client.LeasesGetter // for renewals and releases
}

func (c clientset) Get(ctx context.Context, key types.NamespacedName) (*coordinationv1.Lease, error) {
	return c.plain.Leases(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
}

func (c clientset) Create(ctx context.Context, w *record.Write, dryRun []string) (*coordinationv1.Lease, error) {
	// The encoder writes to the object, and a hedged request sends it twice at once.
	return c.plain.Leases(w.Create.Namespace).Create(ctx, w.Create.DeepCopy(), metav1.CreateOptions{
		FieldManager: w.Manager, DryRun: dryRun,
	})
}

func (c clientset) Patch(
	ctx context.Context, key types.NamespacedName, w *record.Write, dryRun []string,
) (*coordinationv1.Lease, error) {
	leases := c.plain
	if w.Upkeep {
		leases = c.upkeep
	}
	return leases.Leases(key.Namespace).Patch(ctx, key.Name, types.JSONPatchType, w.Patch.JSON(),
		patchOptions(w, dryRun))
}

// patchOptions turns off the search for unknown fields, which costs the server a second parse of the patch.
func patchOptions(w *record.Write, dryRun []string) metav1.PatchOptions {
	return metav1.PatchOptions{FieldManager: w.Manager, FieldValidation: metav1.FieldValidationIgnore, DryRun: dryRun}
}

func (c clientset) Delete(ctx context.Context, key types.NamespacedName, pre *metav1.Preconditions) error {
	return c.plain.Leases(key.Namespace).Delete(ctx, key.Name, metav1.DeleteOptions{Preconditions: pre})
}

func (c clientset) List(
	ctx context.Context, namespace string, opts metav1.ListOptions,
) (*coordinationv1.LeaseList, error) {
	return c.plain.Leases(namespace).List(ctx, opts)
}

func (c clientset) Watch(ctx context.Context, namespace string, opts metav1.ListOptions) (watch.Interface, error) {
	return c.plain.Leases(namespace).Watch(ctx, opts)
}
