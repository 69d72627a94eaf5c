// Command labels has two owners contend for one object through a lease in its labels.
package main

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/demo"
)

func main() { demo.Main(story) }

func newOwner(name string) (*leaselock.LabelLease, error) {
	return leaselock.NewLabelLease(name, leaselock.WithTTL(40*time.Minute), leaselock.WithRenewBelow(20*time.Minute))
}

func story(ctx context.Context, s demo.Stage) error {
	bucket := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Namespace: "default", Name: "bucket", Labels: map[string]string{"team": "storage"},
	}}
	east, eastErr := newOwner("east")
	west, westErr := newOwner("west")
	store, storeErr := leaselock.ObjectLabels(s.Admin, bucket)
	if err := errors.Join(eastErr, westErr, storeErr, s.Admin.Create(ctx, bucket)); err != nil {
		return err
	}

	// The saved form reads the labels and writes them back, conditionally.
	_, err := east.Obtain(ctx, store)
	s.Say("east obtains:", demo.Outcome(err))
	_, err = west.Obtain(ctx, store)
	s.Say("west obtains:", demo.Outcome(err))
	s.Say("east releases:", demo.Outcome(east.Release(ctx, store)))

	// The soft form rides on the owner's own next write. An Update is conditional on the resourceVersion.
	if err := s.Admin.Get(ctx, client.ObjectKeyFromObject(bucket), bucket); err != nil {
		return err
	}
	if _, err := west.SoftObtain(bucket.Labels); err != nil {
		return err
	}
	bucket.Data = map[string]string{"region": "west"}
	s.Say("west obtains with its own update:", demo.Outcome(s.Admin.Update(ctx, bucket)))
	_, err = east.Obtain(ctx, store)
	s.Say("east obtains:", demo.Outcome(err))
	return nil
}
