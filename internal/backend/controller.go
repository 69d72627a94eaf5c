package backend

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

var leaseKind = coordinationv1.SchemeGroupVersion.WithKind("Lease")

// cachedContinue is the continue token of every List that a manager's cache serves, and the cache refuses it.
const cachedContinue = "continue-not-supported"

// ForClient returns a Store over a controller-runtime client or its fake.
func ForClient(c client.Client) *store.Store { return store.New(controller{c}) }

// controller handles Leases as Unstructured, so the client's scheme need not know them.
type controller struct{ c client.Client }

// Stub returns an object that has only a kind and a key.
func Stub(kind schema.GroupVersionKind, key types.NamespacedName) *unstructured.Unstructured {
	u := &unstructured.Unstructured{}
	u.SetGroupVersionKind(kind)
	u.SetNamespace(key.Namespace)
	u.SetName(key.Name)
	return u
}

// GetLive fills in a Stub from the server.
//
// A manager's client sends Unstructured reads past its cache, unless it was built with Cache.Unstructured. It
// never caches a subresource, and the subresource with no name is the object itself. A caller's own mock or
// wrapper expects a Get, so only a plain client is asked that way.
func GetLive(ctx context.Context, c client.Client, u *unstructured.Unstructured) error {
	if isPlain(c) {
		return c.SubResource("").Get(own(ctx), u.DeepCopy(), u)
	}
	return c.Get(own(ctx), client.ObjectKeyFromObject(u), u)
}

// dryRunSpy is an option that finds out whether a wrapper has made the request a dry run. It keeps a pointer
// into the options that it is applied to, and looks there once all the others have been applied too.
type dryRunSpy struct{ dryRun *[]string }

func (s *dryRunSpy) ApplyToCreate(o *client.CreateOptions) { s.dryRun = &o.DryRun }
func (s *dryRunSpy) ApplyToPatch(o *client.PatchOptions)   { s.dryRun = &o.DryRun }
func (s *dryRunSpy) ApplyToDelete(o *client.DeleteOptions) { s.dryRun = &o.DryRun }

// verdict returns the request's error, or store.ErrDryRun if it succeeded as a dry run that nobody asked for.
func (s *dryRunSpy) verdict(err error, asked []string) error {
	if err == nil && len(asked) == 0 && s.dryRun != nil && len(*s.dryRun) > 0 {
		return store.ErrDryRun
	}
	return err
}

// PatchLive applies a JSON Patch to a Stub's object, and fails if the client only pretends to.
func PatchLive(
	ctx context.Context, c client.Client, u *unstructured.Unstructured, p record.Patch, opts metav1.PatchOptions,
) error {
	spy := &dryRunSpy{}
	all := &client.PatchOptions{
		DryRun: opts.DryRun, FieldManager: opts.FieldManager, FieldValidation: opts.FieldValidation,
	}
	return spy.verdict(c.Patch(own(ctx), u, client.RawPatch(types.JSONPatchType, p.JSON()), all, spy), opts.DryRun)
}

func (c controller) Get(ctx context.Context, key types.NamespacedName) (*coordinationv1.Lease, error) {
	u := Stub(leaseKind, key)
	if err := GetLive(ctx, c.c, u); err != nil {
		return nil, err
	}
	return store.ToLease(u)
}

func (c controller) Create(ctx context.Context, w *record.Write, dryRun []string) (*coordinationv1.Lease, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(w.Create)
	if err != nil {
		return nil, err
	}
	u := &unstructured.Unstructured{Object: content}
	u.SetGroupVersionKind(leaseKind)
	spy := &dryRunSpy{}
	opts := &client.CreateOptions{FieldManager: w.Manager, DryRun: dryRun}
	if err := spy.verdict(c.c.Create(own(ctx), u, opts, spy), dryRun); err != nil {
		return nil, err
	}
	return store.ToLease(u)
}

func (c controller) Patch(
	ctx context.Context, key types.NamespacedName, w *record.Write, dryRun []string,
) (*coordinationv1.Lease, error) {
	u := Stub(leaseKind, key)
	if err := PatchLive(ctx, c.c, u, w.Patch, patchOptions(w, dryRun)); err != nil {
		return nil, err
	}
	return store.ToLease(u)
}

func (c controller) Delete(ctx context.Context, key types.NamespacedName, pre *metav1.Preconditions) error {
	spy := &dryRunSpy{}
	return spy.verdict(c.c.Delete(own(ctx), Stub(leaseKind, key), client.Preconditions(*pre), spy), nil)
}

func (c controller) List(
	ctx context.Context, namespace string, opts metav1.ListOptions,
) (*coordinationv1.LeaseList, error) {
	selector, err := labels.Parse(opts.LabelSelector)
	if err != nil {
		return nil, err
	}
	u := emptyList()
	err = c.c.List(own(ctx), u, &client.ListOptions{
		Namespace: namespace, LabelSelector: selector, Limit: opts.Limit, Continue: opts.Continue,
	})
	if err != nil {
		return nil, err
	}
	if u.GetContinue() == cachedContinue {
		u.SetContinue("")
		if opts.Limit > 0 && int64(len(u.Items)) >= opts.Limit {
			opts.Limit = 0 // The cache has cut the list short, and has no next page.
			return c.List(ctx, namespace, opts)
		}
	}
	list := &coordinationv1.LeaseList{}
	return list, runtime.DefaultUnstructuredConverter.FromUnstructured(u.UnstructuredContent(), list)
}

func (c controller) Watch(ctx context.Context, namespace string, opts metav1.ListOptions) (watch.Interface, error) {
	watcher, ok := c.c.(client.WithWatch)
	if !ok {
		return nil, store.ErrCannotWatch
	}
	return watcher.Watch(ctx, emptyList(), &client.ListOptions{Namespace: namespace, Raw: &opts})
}

func emptyList() *unstructured.UnstructuredList {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(coordinationv1.SchemeGroupVersion.WithKind("LeaseList"))
	return list
}
