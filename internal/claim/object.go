package claim

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/txn"
)

// A HolderObject is the object on whose behalf a Claim is made, and the way to read such objects.
type HolderObject struct {
	record.Object
	Live client.Reader
}

// read returns the metadata of the object that has o's name now, or nil if the API server says that there is none.
func (h *HolderObject) read(ctx context.Context, o record.Object) (*metav1.PartialObjectMetadata, error) {
	ctx, cancel := context.WithTimeout(ctx, txn.RequestTimeout)
	defer cancel()
	found := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: o.APIVersion, Kind: o.Kind}}
	err := h.Live.Get(ctx, types.NamespacedName{Namespace: o.Namespace, Name: o.Name}, found)
	switch {
	case store.ProvesAbsence(err):
		return nil, nil
	case apierrors.IsNotFound(err):
		// It is a proxy's, or the kind is not served. A caller must not take it for the object's absence either.
		return nil, fmt.Errorf("read %s %q: %s", o.Kind, o.Name, err.Error())
	case err != nil:
		return nil, fmt.Errorf("read %s %q: %w", o.Kind, o.Name, err)
	}
	return found, nil
}

// gone reports whether the object that a Claim has recorded no longer exists. One that is terminating still does.
func (h *HolderObject) gone(ctx context.Context, claim record.Holding) (bool, error) {
	recorded, ok := claim.Payload.Object()
	if h == nil || !ok {
		return false, nil
	}
	found, err := h.read(ctx, recorded)
	return err == nil && (found == nil || found.UID != recorded.UID), err
}

// differsFrom reports whether a Claim has recorded another object than h.
func (h *HolderObject) differsFrom(claim record.Holding) bool {
	recorded, ok := claim.Payload.Object()
	return h != nil && ok && recorded.UID != h.UID
}

// checkCurrent fails if the caller's object is gone, replaced or terminating, as it is in a stale reconcile.
func (h *HolderObject) checkCurrent(ctx context.Context) error {
	if h == nil {
		return nil
	}
	found, err := h.read(ctx, h.Object)
	kind := schema.GroupResource{Resource: h.Kind}
	switch {
	case err != nil:
		return err
	case found == nil:
		err = apierrors.NewNotFound(kind, h.Name)
	case found.UID != h.UID:
		err = apierrors.NewConflict(kind, h.Name, errors.New("it has been replaced"))
	case found.DeletionTimestamp != nil:
		err = apierrors.NewConflict(kind, h.Name, errors.New("it is being deleted"))
	default:
		return nil
	}
	return fmt.Errorf("%w: no Claim begins for this object: %w", errs.ErrNotHeld, err)
}
