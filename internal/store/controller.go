package store

import (
	"context"
	"errors"
	"reflect"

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
)

var (
	leaseKind      = coordinationv1.SchemeGroupVersion.WithKind("Lease")
	errCannotWatch = errors.New("this client cannot watch")
)

// ForClient returns a Store over a controller-runtime client or its fake.
func ForClient(c client.Client) *Store { return &Store{backend: controller{c}} }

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

// GetLive fills in a Stub from the server, and starts no informer.
//
// A manager's client sends Unstructured reads past its cache unless it was built with Cache.Unstructured,
// which Cluster API's managers are. It never caches a subresource, and the subresource with no name is the
// object itself. Fakes refuse that request and wrappers expect a Get, so only the bare client is sent it.
func GetLive(ctx context.Context, c client.Client, u *unstructured.Unstructured) error {
	if reflect.TypeOf(c).String() == "*client.client" {
		return c.SubResource("").Get(ctx, u.DeepCopy(), u)
	}
	return c.Get(ctx, client.ObjectKeyFromObject(u), u)
}

func (c controller) get(ctx context.Context, key types.NamespacedName) (*coordinationv1.Lease, error) {
	u := Stub(leaseKind, key)
	if err := GetLive(ctx, c.c, u); err != nil {
		return nil, err
	}
	return toLease(u)
}

func (c controller) create(ctx context.Context, w *record.Write) (*coordinationv1.Lease, error) {
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(w.Create)
	if err != nil {
		return nil, err
	}
	u := &unstructured.Unstructured{Object: content}
	u.SetGroupVersionKind(leaseKind)
	if err := c.c.Create(ctx, u, client.FieldOwner(w.Manager)); err != nil {
		return nil, err
	}
	return toLease(u)
}

func (c controller) patch(ctx context.Context, key types.NamespacedName, w *record.Write, body []byte) (*coordinationv1.Lease, error) {
	u, opts := Stub(leaseKind, key), patchOptions(w)
	err := c.c.Patch(ctx, u, client.RawPatch(types.JSONPatchType, body),
		client.FieldOwner(opts.FieldManager), client.FieldValidation(opts.FieldValidation))
	if err != nil {
		return nil, err
	}
	return toLease(u)
}

func (c controller) delete(ctx context.Context, key types.NamespacedName, pre *metav1.Preconditions) error {
	return c.c.Delete(ctx, Stub(leaseKind, key), client.Preconditions(*pre))
}

func (c controller) list(ctx context.Context, namespace string, opts metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	selector, err := labels.Parse(opts.LabelSelector)
	if err != nil {
		return nil, err
	}
	u := emptyList()
	err = c.c.List(ctx, u, &client.ListOptions{
		Namespace: namespace, LabelSelector: selector, Limit: opts.Limit, Continue: opts.Continue,
	})
	if err != nil {
		return nil, err
	}
	list := &coordinationv1.LeaseList{}
	return list, runtime.DefaultUnstructuredConverter.FromUnstructured(u.UnstructuredContent(), list)
}

func (c controller) watch(ctx context.Context, namespace string, opts metav1.ListOptions) (watch.Interface, error) {
	watcher, ok := c.c.(client.WithWatch)
	if !ok {
		return nil, errCannotWatch
	}
	return watcher.Watch(ctx, emptyList(), &client.ListOptions{Namespace: namespace, Raw: &opts})
}

func emptyList() *unstructured.UnstructuredList {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(coordinationv1.SchemeGroupVersion.WithKind("LeaseList"))
	return list
}

func toLease(u *unstructured.Unstructured) (*coordinationv1.Lease, error) {
	lease := &coordinationv1.Lease{}
	return lease, runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, lease)
}
