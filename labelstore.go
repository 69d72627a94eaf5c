package leaselock

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/backend"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
)

// A LabelStore keeps the labels of one resource, for a [LabelLease].
type LabelStore interface {
	// Labels returns the current labels, never from a cache, and a version that changes whenever they do,
	// such as an ETag.
	Labels(ctx context.Context) (labels map[string]string, version string, err error)
	// SwapLabels replaces all the labels if, and only if, the resource is still at version. If it is not,
	// SwapLabels returns false and no error. The check and the write must be one atomic step.
	SwapLabels(ctx context.Context, version string, labels map[string]string) (swapped bool, err error)
}

// ObjectLabels returns the LabelStore of the Kubernetes object with obj's kind, namespace and name. It reads
// past a manager's cache, needs the verbs get and patch on the object, and never changes obj itself.
func ObjectLabels(c client.Client, obj client.Object) (LabelStore, error) {
	if isNil(c) || isNil(obj) || obj.GetName() == "" {
		return nil, failure("object labels", invalid("pass a client, and an object that has a name"))
	}
	kind, err := c.GroupVersionKindFor(obj)
	if err != nil {
		return nil, failure("object labels",
			fmt.Errorf("%w: add the object's type to the client's scheme: %w", ErrInvalid, err))
	}
	return objectLabels{client: c, kind: kind, key: client.ObjectKeyFromObject(obj)}, nil
}

type objectLabels struct {
	client client.Client
	kind   schema.GroupVersionKind
	key    types.NamespacedName
}

func (o objectLabels) Labels(ctx context.Context) (map[string]string, string, error) {
	obj := backend.Stub(o.kind, o.key)
	err := backend.GetLive(ctx, o.client, obj)
	return obj.GetLabels(), obj.GetResourceVersion(), err
}

func (o objectLabels) SwapLabels(ctx context.Context, version string, labels map[string]string) (bool, error) {
	err := backend.PatchLive(ctx, o.client, backend.Stub(o.kind, o.key), record.ReplaceLabels(version, labels),
		metav1.PatchOptions{})
	if err != nil && (store.FailedTest(err) || apierrors.IsConflict(err)) {
		return false, nil
	}
	return err == nil, err
}
